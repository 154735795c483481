"""Wraps a model's inference as a tensor-to-tensor function, for `torch.compile` and export."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from centernet2.errors import ConfigError
from centernet2.modeling.graph_support import get_static_shape_blocker
from centernet2.ops.boxes import clip_boxes
from centernet2.ops.static_shapes import PADDING_SCORE

Outputs = dict[str, Tensor]

# Each output's field in `Instances`.
_FIELDS = {
    "boxes": "pred_boxes",
    "scores": "scores",
    "classes": "pred_classes",
    "head_boxes": "pred_head_boxes",
    "masks": "box_masks",
}
_OVERRIDABLE_ATTRIBUTES = (
    *("test_score_thresh", "test_topk_per_image", "test_nms_thresh", "test_soft_nms"),
    *("test_multi_scale", "mask_on"),
)


class InferenceCore(nn.Module):
    """Wraps a detector so that it maps uint8 images to tensors named as in `_FIELDS`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self._modules_by_attribute = {
            name: [
                module
                for module in model.modules()
                if name in vars(module) or hasattr(type(module), name)
            ]
            for name in _OVERRIDABLE_ATTRIBUTES
        }

    def forward(self, image: Tensor, thresholds: Tensor | None = None) -> Outputs:
        """Return padded outputs. Call it under `use_static_shapes`, then `remove_padding`.

        Args:
            image: uint8 [H, W, 3], resized and in the model's color order.
            thresholds: [K], the score to exceed in each class; by default the model's.
        """
        return self._detect_outputs([{"image": image.permute(2, 0, 1)}], thresholds)[0]

    def detect_batch(
        self, images: Tensor, image_sizes: Tensor | None = None, thresholds: Tensor | None = None
    ) -> Outputs:
        """`forward` for `images` [N, H, W, 3]. Each output has a leading axis of N.

        Args:
            image_sizes: [N, 2], each (height, width) before padding, if `images` are padded.
        """
        items = [{"image": image.permute(2, 0, 1)} for image in images]
        if image_sizes is not None:
            for item, image_size in zip(items, image_sizes, strict=True):
                item["image_size"] = image_size
        per_image = self._detect_outputs(items, thresholds)
        return {
            name: torch.stack([outputs[name] for outputs in per_image]) for name in per_image[0]
        }

    def detect(self, items: list[dict[str, Any]]) -> list[Instances]:
        """The detections in the pixels of each item's "image", with any `box_masks`."""
        if not hasattr(self.model, "inference"):  # Detectron2's dense detectors.
            return [outputs["instances"] for outputs in self.model(items)]
        # Detectron2's postprocessing would paste each mask into a full-size image.
        results = self.model.inference(items, do_postprocess=False)
        for instances in results:
            if instances.has("pred_masks"):
                instances.set("box_masks", instances.pred_masks[:, 0].float())
                instances.remove("pred_masks")
        return results

    def _detect_outputs(
        self, items: list[dict[str, Any]], thresholds: Tensor | None
    ) -> list[Outputs]:
        with self.override_attributes(test_score_thresh=thresholds):
            return [_to_outputs(instances, thresholds) for instances in self.detect(items)]

    @contextmanager
    def override_attributes(self, **attributes: Any) -> Iterator[None]:
        """Set each non-None value on every submodule that has that attribute, until exit."""
        changes = [
            (module, name, getattr(module, name), value)
            for name, value in attributes.items()
            if value is not None
            for module in self._modules_by_attribute[name]
        ]
        try:
            for module, name, _, value in changes:
                setattr(module, name, value)
            yield
        finally:
            for module, name, original, _ in changes:
                setattr(module, name, original)

    def require_static_shapes(self, purpose: str) -> None:
        """Raise `ConfigError`, naming `purpose`, unless the model supports static shapes."""
        if blocker := get_static_shape_blocker(self.model):
            raise ConfigError(f"{purpose} is not possible with {blocker}.")


def _to_outputs(instances: Instances, thresholds: Tensor | None) -> Outputs:
    fields = instances.get_fields()
    outputs = {
        name: getattr(fields[field], "tensor", fields[field])
        for name, field in _FIELDS.items()
        if field in fields
    }
    if "head_boxes" not in outputs:
        outputs["boxes"] = clip_boxes(outputs["boxes"], instances.image_size)
    valid = Boxes(outputs["boxes"]).nonempty()
    if thresholds is not None:
        valid &= outputs["scores"] > thresholds[outputs["classes"]]
    return outputs | {"scores": outputs["scores"].where(valid, PADDING_SCORE)}


def remove_padding(outputs: Outputs) -> Outputs:
    """Drop the rows of one image's `outputs` whose score is `PADDING_SCORE`."""
    keep = (outputs["scores"] > PADDING_SCORE).nonzero()[:, 0]
    return {name: column.index_select(0, keep) for name, column in outputs.items()}


def build_instances(outputs: Outputs, size: tuple[int, int]) -> Instances:
    """Convert one image's `outputs` to `Instances` of `size` (height, width)."""
    fields = {
        _FIELDS[name]: Boxes(column) if name.endswith("boxes") else column
        for name, column in outputs.items()
    }
    return Instances(size, **fields)
