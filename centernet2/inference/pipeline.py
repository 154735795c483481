"""Splits images into tiles and test-time augmentations, runs a backend, and merges the results."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor

from centernet2.config import get_value
from centernet2.data.image_io import BgrImage
from centernet2.inference.backends.base import Backend, InferenceOptions, ViewInput
from centernet2.inference.batching import map_split_items, run_in_batches
from centernet2.inference.tiling import compute_tiles, merge_tile_detections
from centernet2.inference.views import TestTimeTransform, build_views
from centernet2.modeling.postprocessing import rescale_detections, suppress_detections
from centernet2.modeling.spec import get_detector_spec
from centernet2.ops.masks import quantize_masks

# The masks of an image with more tiles are quantized, since they would take gigabytes.
_MAX_TILES_WITH_FLOAT_MASKS = 256


class _Tile(NamedTuple):
    image: BgrImage
    options: InferenceOptions
    quantizes_masks: bool


class InferencePipeline:
    """Maps BGR images to detections. The options are those of `Detector.detect`.

    Args:
        thresholds: [K], or None.
    """

    def __init__(
        self,
        backend: Backend,
        cfg: CfgNode,
        thresholds: Tensor | None,
        max_detections: int | None,
        masks: bool,
        centers: Tensor | None = None,
    ) -> None:
        self._backend, self._cfg = backend, cfg
        self._predicts_masks = masks and cfg.MODEL.MASK_ON
        has_one_view = len(build_views((1, 1), cfg)) == 1
        self._options = InferenceOptions(
            thresholds=thresholds,
            max_detections=max_detections,
            masks=self._predicts_masks and has_one_view,
            # Soft-NMS lowers scores, so it must see each box only once: when the views are merged.
            applies_nms=has_one_view or not cfg.MODEL.ROI_HEADS.SOFT_NMS,
            is_tta=cfg.TEST.AUG.ENABLED,
            centers=centers,
        )

    def run(self, images: Iterable[BgrImage], batch_size: int) -> Iterator[Instances]:
        """Yield each image's detections, on the CPU and in that image's coordinates."""
        run_views = functools.partial(run_in_batches, self._backend, batch_size=batch_size)

        def run_tiles(tiles: Iterator[_Tile]) -> Iterator[Instances]:
            per_tile = map_split_items(run_views, tiles, self._split_tile)
            return itertools.starmap(self._merge_views, per_tile)

        per_image = map_split_items(run_tiles, images, self._split_image, "Detecting in tiles")
        return itertools.starmap(self._merge_tiles, per_image)

    def _compute_windows(self, image: BgrImage) -> list[list[int]]:
        height, width = image.shape[:2]
        is_tiled = self._cfg.TEST.TILE.ENABLED
        return compute_tiles((height, width), self._cfg) if is_tiled else [[0, 0, width, height]]

    def _split_image(self, image: BgrImage) -> list[_Tile]:
        windows = self._compute_windows(image)
        quantizes_masks = self._predicts_masks and len(windows) > _MAX_TILES_WITH_FLOAT_MASKS
        return [
            _Tile(image[y1:y2, x1:x2], _shift_centers(self._options, x1, y1), quantizes_masks)
            for x1, y1, x2, y2 in windows
        ]

    def _split_tile(self, tile: _Tile) -> list[ViewInput]:
        image, options, _ = tile
        return [ViewInput(image, view, options) for view in build_views(image.shape[:2], self._cfg)]

    def _merge_views(self, tile: _Tile, per_view: list[Instances]) -> Instances:
        (image, options, quantizes_masks), cfg = tile, self._cfg
        thresholds, max_detections = options.thresholds, options.max_detections
        per_view = list(map(_undo_view, per_view, build_views(image.shape[:2], cfg)))
        instances = per_view[0]
        if len(per_view) > 1:
            min_score = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST if thresholds is None else thresholds
            instances = self._apply_nms(
                Instances.cat(per_view),
                cfg.TEST.DETECTIONS_PER_IMAGE if max_detections is None else max_detections,
                None if options.applies_nms else min_score,
            )
        if thresholds is not None:
            instances = instances[instances.scores > thresholds[instances.pred_classes]]
        if max_detections is not None and max_detections >= 0:
            instances = instances[:max_detections]
        if self._predicts_masks and not options.masks:
            instances.box_masks = segment_views(self._backend, cfg, image, instances)
        if quantizes_masks:
            instances.box_masks = quantize_masks(instances.box_masks)
        return instances

    def _merge_tiles(self, image: BgrImage, per_tile: list[Instances]) -> Instances:
        if len(per_tile) == 1:
            return per_tile[0]
        # The config's limit is per tile, and soft-NMS has already run.
        max_detections = (
            -1 if self._options.max_detections is None else self._options.max_detections
        )
        apply_nms = functools.partial(self._apply_nms, max_detections=max_detections)
        windows = self._compute_windows(image)
        min_iou = min(value for value in self._get_nms_thresholds() if value is not None)
        instances = merge_tile_detections(per_tile, windows, image.shape[:2], apply_nms, min_iou)
        return instances[:max_detections] if max_detections >= 0 else instances

    def _get_nms_thresholds(self) -> tuple[float, float | None]:
        """Return the IoU threshold for boxes, and with Joint NMS that for head boxes."""
        spec, pair_cfg = get_detector_spec(self._cfg), self._cfg.MODEL.DOUBLE_ANCHOR
        is_joint = spec.has_head_boxes and pair_cfg.JOINT_NMS
        iou_threshold = get_value(self._cfg, spec.nms_threshold_key)
        return iou_threshold, pair_cfg.HEAD_NMS_THRESH if is_joint else None

    def _apply_nms(
        self,
        instances: Instances,
        max_detections: int,
        soft_nms_threshold: float | Tensor | None = None,
    ) -> Instances:
        iou_threshold, head_iou_threshold = self._get_nms_thresholds()
        # Flipping can round a very thin box to zero width.
        instances = instances[instances.pred_boxes.nonempty()]
        return suppress_detections(
            instances, iou_threshold, max_detections, soft_nms_threshold, head_iou_threshold
        )


def segment_views(backend: Backend, cfg: CfgNode, image: BgrImage, instances: Instances) -> Tensor:
    """Return the `box_masks` [D, M, M] of `instances` in a BGR `image`, averaged over its views."""
    views = build_views(image.shape[:2], cfg)
    per_view = (backend.segment(image, view, instances) for view in views)
    return functools.reduce(torch.add, per_view) / len(views)


def _shift_centers(options: InferenceOptions, left: int, top: int) -> InferenceOptions:
    if options.centers is None:
        return options
    return dataclasses.replace(options, centers=options.centers - torch.tensor([left, top, 0]))


def _undo_view(instances: Instances, view: TestTimeTransform) -> Instances:
    """Transform from the view's pixels to the original image's."""
    instances = rescale_detections(instances, *view.original)
    for boxes in instances.get_fields().values():
        if isinstance(boxes, Boxes):
            boxes.tensor = view.flip_boxes(boxes.tensor)
    return instances
