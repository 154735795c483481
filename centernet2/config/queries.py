"""Reading values from a config, including those that several keys determine."""

import operator
from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode

from centernet2.errors import ConfigError

# The official flags and the losses that they select, in order of precedence.
_LOSS_BY_FLAG = {
    "USE_FED_LOSS": "federated",
    "USE_EQL_LOSS": "equalization",
    "USE_SIGMOID_CE": "sigmoid",
}


def get_value(cfg: CfgNode, key: str) -> Any:
    """Return the value of a dotted `key`, such as "MODEL.DEVICE"."""
    return operator.attrgetter(key)(cfg)


def flatten_config(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaf values of the nested mapping `node`, by `prefix` plus their dotted key."""
    values: dict[str, Any] = {}
    for name, value in node.items():
        key = f"{prefix}{name}"
        values |= flatten_config(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
    return values


def is_rgb(cfg: CfgNode) -> bool:
    """Return whether `INPUT.FORMAT` is RGB rather than BGR. Raises `ConfigError` for any other."""
    if cfg.INPUT.FORMAT not in ("BGR", "RGB"):
        raise ConfigError(f"INPUT.FORMAT must be 'BGR' or 'RGB', not '{cfg.INPUT.FORMAT}'.")
    return cfg.INPUT.FORMAT == "RGB"


def get_class_loss_name(cfg: CfgNode) -> str:
    """Return `CLASS_LOSS` or, if it is empty, the loss that the official flags select."""
    head_cfg = cfg.MODEL.ROI_BOX_HEAD
    flagged_losses = (name for flag, name in _LOSS_BY_FLAG.items() if head_cfg[flag])
    return head_cfg.CLASS_LOSS or next(flagged_losses, "softmax")


def get_overridden_loss_flags(cfg: CfgNode) -> list[str]:
    """Return the enabled flags of `MODEL.ROI_BOX_HEAD` that select a loss which is not in use."""
    name = get_class_loss_name(cfg)
    active_losses = {name, "sigmoid"} if name in _LOSS_BY_FLAG.values() else {name}
    loss_by_flag = _LOSS_BY_FLAG | {"FED_LOSS_IMAGE_LABELS": "federated"}
    head_cfg = cfg.MODEL.ROI_BOX_HEAD
    return [
        flag for flag, loss in loss_by_flag.items() if head_cfg[flag] and loss not in active_losses
    ]


def get_unsupported_feature(cfg: CfgNode) -> str | None:
    """Return the name of an enabled feature that `FastRCNNOutputLayers` lacks, or None."""
    if (name := get_class_loss_name(cfg)) != "softmax":
        return f"The {name} loss"
    if cfg.MODEL.ROI_HEADS.SOFT_NMS:
        return "MODEL.ROI_HEADS.SOFT_NMS"
    return "Score fusion" if cfg.MODEL.ROI_BOX_HEAD.MULT_PROPOSAL_SCORE else None


def validate_no_box_predictor_keys(cfg: CfgNode) -> None:
    """Raise `ConfigError` if `cfg`, whose model has no box head, enables a box head's feature."""
    if feature := get_unsupported_feature(cfg):
        raise ConfigError(
            f"{feature} needs a box head, and {cfg.MODEL.META_ARCHITECTURE} has none."
        )
