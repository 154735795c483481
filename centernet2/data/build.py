"""Building the training and test data loaders."""

import functools
import os
from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import build_detection_test_loader
from detectron2.utils import comm
from torch.utils.data import DataLoader

from centernet2.data.batches import TrainLoader
from centernet2.data.dataset import Record, Split, has_head
from centernet2.data.dataset_mapper import TrainingMapper, map_test_record
from centernet2.data.labeled_images import LabeledImageMapper
from centernet2.data.tiles import split_into_tiles
from centernet2.data.workers import configure_workers
from centernet2.errors import ConfigError, DataError, format_truncated_list
from centernet2.modeling.spec import has_head_boxes


def build_train_loader(
    cfg: CfgNode, split: Split, labeled_images: Sequence[Record] = ()
) -> TrainLoader:
    """Return this rank's infinite loader of augmented batches of `split` and `labeled_images`.

    Raises:
        ConfigError: the batch size or an input key of `cfg` is invalid.
        DataError: the masks or head boxes that the model needs are missing from `split`.
    """
    if cfg.MODEL.KEYPOINT_ON or cfg.MODEL.LOAD_PROPOSALS:
        raise ConfigError("MODEL.KEYPOINT_ON and LOAD_PROPOSALS need Detectron2's DefaultTrainer.")
    batch_size, num_micro_batches = (
        cfg.SOLVER.IMS_PER_BATCH,
        comm.get_world_size() * cfg.SOLVER.ACCUMULATION,
    )
    if min(batch_size, num_micro_batches) <= 0 or batch_size % num_micro_batches:
        raise ConfigError(
            f"SOLVER.IMS_PER_BATCH must be a positive multiple of {num_micro_batches}, the number "
            "of processes times SOLVER.ACCUMULATION."
        )
    split = split_into_tiles(split, cfg.INPUT.TILE_SIZE)
    nonempty_records = [record for record in split.records if _get_objects(record)]
    if has_head_boxes(cfg):
        _validate_head_boxes(split)
    records = nonempty_records if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS else split.records
    mapper: Any = TrainingMapper(cfg, _select_mask_format(cfg, nonempty_records), records)
    if labeled_images:
        mapper = LabeledImageMapper(cfg, mapper, labeled_images)
    return TrainLoader(cfg, records, mapper, _get_num_workers(cfg))


def build_test_loader(cfg: CfgNode, split: Split) -> DataLoader:
    """Return this rank's images of `split` at the test size of `cfg`, in batches of one."""
    mapper = functools.partial(map_test_record, cfg)
    return configure_workers(
        build_detection_test_loader(split.records, mapper=mapper, num_workers=_get_num_workers(cfg))
    )


def _get_objects(record: Record) -> list[dict[str, Any]]:
    return [item for item in record["annotations"] if not item["iscrowd"]]


def _validate_head_boxes(split: Split) -> None:
    objects = [item for record in split.records for item in _get_objects(record)]
    labels_with_heads = {item["category_id"] for item in objects if has_head(item)}
    if missing_labels := sorted({item["category_id"] for item in objects} - labels_with_heads):
        names = format_truncated_list([split.classes.names[label] for label in missing_labels])
        raise DataError(
            f"The model predicts heads, but '{split.name}' has no head boxes for {names}. "
            "Use .odgt files, or add `head_bbox` to the COCO annotations."
        )


def _select_mask_format(cfg: CfgNode, records: list[Record]) -> str | None:
    if not cfg.MODEL.MASK_ON:
        return None
    objects = (item for record in records for item in _get_objects(record))
    if not (masks := [item["segmentation"] for item in objects if "segmentation" in item]):
        raise DataError("MODEL.MASK_ON needs masks, but no training object has one.")
    all_polygons = all(isinstance(mask, list) for mask in masks)
    # PointRend samples its point labels from bitmasks.
    needs_bitmask = cfg.MODEL.ROI_MASK_HEAD.POINT_HEAD_ON or not all_polygons
    return "bitmask" if needs_bitmask else cfg.INPUT.MASK_FORMAT


def _get_num_workers(cfg: CfgNode) -> int:
    """On a CPU with few num_cores, a worker slows the model by more than it saves."""
    if cfg.MODEL.DEVICE != "cpu":
        return cfg.DATALOADER.NUM_WORKERS
    num_cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return min(cfg.DATALOADER.NUM_WORKERS, num_cores // 8)
