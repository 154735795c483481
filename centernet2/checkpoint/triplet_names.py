"""Converts the tensor names of Duankaiwen/CenterNet's checkpoints to `KeypointTriplets`'s."""

import re
from collections.abc import Mapping

from torch import Tensor

_BRANCH = r"keypoint_heads.\3.\1."
# Applied in order, each to the result of the previous one.
_REWRITES = (
    (r"^(tl|br|ct)_(cnvs)\.(\d+)\.", _BRANCH),
    (r"^(tl|br|ct)_(heats)\.(\d+)\.0\.", _BRANCH + "heat."),
    (r"^(tl|br|ct)_(heats)\.(\d+)\.1\.", _BRANCH + "cls_logits."),
    (r"^(tl|br|ct)_(regrs)\.(\d+)\.", _BRANCH + "offset."),
    (r"^(tl|br|ct)_(tags)\.(\d+)\.", _BRANCH + "embedding."),
    (r"\.(offset|embedding)\.1\.", r".\1.2."),
    # The norm is a submodule of its convolution.
    (r"\.conv\.", "."),
    (r"\.bn\.", ".norm."),
    (r"\.(p_)?bn(\d)\.", r".\1conv\2.norm."),
    (r"\.skip\.0\.", ".shortcut."),
    (r"\.skip\.1\.", ".shortcut.norm."),
    (r"^(inters_|cnvs_)\.(\d+)\.0\.", r"\1.\2."),
    (r"^(inters_|cnvs_)\.(\d+)\.1\.", r"\1.\2.norm."),
    (r"\.(tl|br|ct)\.conv1\.", r".\1.shortcut."),
    (r"\.(tl|br|ct)\.conv2\.", r".\1.output."),
    (r"^pre\.", "backbone.stem."),
    (r"^kps\.", "backbone.stacks."),
    (r"^cnvs\.", "backbone.outputs."),
    (r"^inters_\.(\d+)\.", r"backbone.bridges.\1.from_input."),
    (r"^cnvs_\.(\d+)\.", r"backbone.bridges.\1.from_output."),
    (r"^inters\.(\d+)\.", r"backbone.bridges.\1.block."),
)
_MODULE_NAMES = {
    "up1": "skip",
    "low1": "down",
    "low2": "inner",
    "low3": "up",
    "tl": "top_left",
    "br": "bottom_right",
    "ct": "centre",
    "p1_conv1": "vertical.conv",
    "look_conv1": "vertical.inwards.conv",
    "P1_look_conv": "vertical.mix",
    "p2_conv1": "horizontal.conv",
    "look_conv2": "horizontal.inwards.conv",
    "P2_look_conv": "horizontal.mix",
    "p_conv1": "pooled",
}


def has_official_names(weights: Mapping[str, Tensor]) -> bool:
    """Return whether `weights` uses Duankaiwen/CenterNet's names."""
    return "tl_heats.0.1.weight" in weights


def convert_official_name(name: str) -> str:
    """Return this package's name for the official tensor `name`."""
    for pattern, replacement in _REWRITES:
        name = re.sub(pattern, replacement, name)
    return ".".join(_MODULE_NAMES.get(module_name, module_name) for module_name in name.split("."))
