"""Augmentations that combine samples: mosaic, padding to a fixed size, and copy-paste."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from detectron2.structures import BitMasks, Boxes, Instances, PolygonMasks
from torch import Tensor
from torch.nn import functional as F

_COPY_PASTE_INSTANCE_PROB = 0.5


@dataclass(frozen=True)
class Sample:
    """An augmented image with its ground truth.

    Attributes:
        image: [H, W, 3] in BGR order.
        instances: the objects. Without objects, `gt_masks` may be absent.
        ignore_regions: [R, 4] XYXY boxes.
        image_labels: LVIS's "neg_category_ids" and "not_exhaustive_category_ids", if present.
    """

    image: np.ndarray
    instances: Instances
    ignore_regions: Tensor
    image_labels: dict[str, list[int]]


def compose_samples(
    samples: Sequence[Sample],
    offsets: Sequence[tuple[int, int]],
    size: int,
    pad_color: Sequence[float],
) -> Sample:
    """Return one `size` x `size` sample that contains all of `samples`.

    Args:
        samples: the tiles, which must fit into the canvas and not overlap.
        offsets: the (x, y) of each tile's top left corner.
        size: the side of the canvas in pixels.
        pad_color: the BGR color of pixels that no tile covers.
    """
    canvas = np.empty((size, size, 3), samples[0].image.dtype)
    canvas[:] = np.tile(np.rint(pad_color).astype(canvas.dtype), (size, 1))
    instances, regions = [], []
    for sample, (x, y) in zip(samples, offsets, strict=True):
        height, width = sample.image.shape[:2]
        canvas[y : y + height, x : x + width] = sample.image
        instances.append(_translate_instances(sample.instances, x, y, size))
        regions.append(sample.ignore_regions + torch.tensor([x, y, x, y]))
    return Sample(
        canvas, _concatenate_instances(instances), torch.cat(regions), _merge_image_labels(samples)
    )


def paste_instances(target: Sample, source: Sample, min_visibility: float) -> Sample:
    """Paste a random half of the instances of `source` onto `target`, at the same coordinates.

    Args:
        target, source: samples of equal size, with `BitMasks`.
        min_visibility: an occluded instance is removed if less than this fraction of its mask
            remains. Otherwise its mask and box shrink to the visible pixels.

    Returns:
        A new sample, or `target` if no instance was selected.
    """
    is_selected = np.random.uniform(size=len(source.instances)) < _COPY_PASTE_INSTANCE_PROB
    if source.instances.has("gt_has_mask"):
        is_selected &= source.instances.gt_has_mask.numpy()
    if not is_selected.any():
        return target
    pasted = source.instances[torch.from_numpy(is_selected)]
    occluder = pasted.gt_masks.tensor.numpy().any(0)
    image = cv2.copyTo(source.image, occluder.view(np.uint8), target.image.copy())

    instances = target.instances
    if len(instances):
        masks, boxes = instances.gt_masks.tensor.numpy(), instances.gt_boxes.clone()
        visible_masks = masks & ~occluder
        keep = torch.ones(len(instances), dtype=torch.bool)
        for index, (mask, visible_mask) in enumerate(zip(masks, visible_masks, strict=True)):
            area, visible_area = np.count_nonzero(mask), np.count_nonzero(visible_mask)
            if visible_area < area:
                keep[index] = bool(visible_area >= max(min_visibility * area, 1))
                x, y, width, height = cv2.boundingRect(visible_mask.view(np.uint8))
                boxes.tensor[index] = torch.tensor([x, y, x + width, y + height])
        fields = instances.get_fields() | {"gt_boxes": boxes, "gt_masks": BitMasks(visible_masks)}
        instances = Instances(instances.image_size, **fields)[keep]
    # Only labeled objects are pasted, so `source` adds classes but no unlabeled instances.
    image_labels = dict(target.image_labels)
    if "neg_category_ids" in image_labels:
        pasted_ids = set((pasted.gt_classes + 1).tolist())
        image_labels["neg_category_ids"] = sorted({*image_labels["neg_category_ids"]} - pasted_ids)
    instances = _concatenate_instances([instances, pasted])
    return Sample(image, instances, target.ignore_regions, image_labels)


def _translate_instances(instances: Instances, x: int, y: int, size: int) -> Instances:
    height, width = instances.image_size
    translated = Instances((size, size))
    for name, field in instances.get_fields().items():
        if isinstance(field, Boxes):
            field = Boxes(field.tensor + torch.tensor([x, y, x, y]))
        elif isinstance(field, BitMasks):
            field = BitMasks(F.pad(field.tensor, (x, size - x - width, y, size - y - height)))
        elif isinstance(field, PolygonMasks):
            field = PolygonMasks(
                [
                    [(polygon.reshape(-1, 2) + np.array([x, y])).ravel() for polygon in mask]
                    for mask in field
                ]
            )
        translated.set(name, field)
    return translated


def _concatenate_instances(instances: Sequence[Instances]) -> Instances:
    """Skips empty `Instances`, whose fields can differ."""
    return Instances.cat([item for item in instances if len(item)] or [instances[0]])


def _merge_image_labels(samples: Sequence[Sample]) -> dict[str, list[int]]:
    """A class is verified absent if it is in every tile, and not exhaustive if it is in any.

    A tile without "neg_category_ids" is exhaustively labeled, and so excludes no class.
    """
    merged = {}
    for key, merge_sets in (
        ("neg_category_ids", set.intersection),
        ("not_exhaustive_category_ids", set.union),
    ):
        if id_sets := [set(s.image_labels[key]) for s in samples if key in s.image_labels]:
            merged[key] = sorted(merge_sets(*id_sets))
    return merged
