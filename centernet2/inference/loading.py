"""Resolving the config and the classes of a checkpoint."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from centernet2 import model_zoo
from centernet2.checkpoint import Checkpoint
from centernet2.checkpoint.published import PUBLISHED_MODELS
from centernet2.classes import Classes
from centernet2.config import (
    KeyPolicy,
    Opts,
    flatten_config,
    merge_overrides,
    parse_opts,
    restore_config,
    select_values,
)
from centernet2.errors import ConfigError, WeightsError
from centernet2.evaluation import load_ground_truth
from centernet2.modeling.detic.vocabulary import get_published_classes
from centernet2.modeling.spec import get_detector_spec, get_num_classes
from centernet2.utils.file_io import PathLike


def resolve_config(checkpoint: Checkpoint, config: PathLike | None, opts: Opts) -> CfgNode:
    """Return the config to load `checkpoint` with.

    Args:
        checkpoint: supplies the config if `config` is None, and else the values of the
            data-dependent keys that the user did not set. A published checkpoint is recognized by
            its file name.
        config: a path or a zoo name.
        opts: alternating config keys and values to merge last.
    """
    published = PUBLISHED_MODELS.get(checkpoint.path.stem)
    if config is None and checkpoint.config is None and published:
        cfg = model_zoo.get_config(published.config, ["TEST.VOCABULARY", published.vocabulary])
        merge_overrides(cfg, parse_opts(opts))
    elif config is None:
        if checkpoint.config is None:
            raise ConfigError(
                f"{checkpoint.path} does not contain a config. Pass the one that it was trained "
                "with, for example --config CenterNet2_R50_1x."
            )
        cfg = restore_config(checkpoint.config)
        merge_overrides(cfg, parse_opts(opts))
    else:
        cfg = model_zoo.get_config(config, opts)
        if checkpoint.config is not None:
            stored_values = flatten_config(restore_config(checkpoint.config))
            keys = set(select_values(cfg, KeyPolicy.DATA_DEPENDENT))
            keys.update(get_detector_spec(cfg).data_dependent_keys)
            if cfg.MODEL.AUTO_MASKS:
                keys.add("MODEL.MASK_ON")
            keys -= model_zoo.get_override_keys(config, opts)
            merge_overrides(cfg, {key: stored_values[key] for key in keys}, str(checkpoint.path))
    # This also keeps a timm backbone from downloading weights that are about to be replaced.
    cfg.MODEL.WEIGHTS = str(checkpoint.path)
    return cfg


def resolve_classes(checkpoint: Checkpoint, cfg: CfgNode) -> Classes:
    """Return the classes in `checkpoint`, or for a third-party one those of `cfg`'s datasets."""
    if checkpoint.classes is not None:
        if len(checkpoint.classes) != get_num_classes(cfg):
            raise WeightsError(
                f"{checkpoint.path} has {len(checkpoint.classes)} `class_names`, but NUM_CLASSES "
                f"is {get_num_classes(cfg)}."
            )
        return checkpoint.classes
    first_id = 0
    for name in (*cfg.DATASETS.TEST, *cfg.DATASETS.TRAIN):
        metadata = MetadataCatalog.get(name)
        first_id = metadata.get("first_category_id", first_id)
        classes = Classes.from_metadata(metadata) or _read_annotation_classes(metadata)
        if classes is not None and len(classes) == get_num_classes(cfg):
            return classes
    if cfg.MODEL.ROI_BOX_HEAD.USE_ZEROSHOT_CLS:
        return get_published_classes(get_num_classes(cfg))
    return Classes.from_count(get_num_classes(cfg), first_id)


def _read_annotation_classes(metadata: Any) -> Classes | None:
    """Objects365's class names are only in its annotation file, not in its metadata."""
    path = Path(metadata.get("json_file") or "")
    if not (metadata.get("is_benchmark") and path.is_file()):
        return None
    classes = load_ground_truth(path).classes
    ids, names = zip(*sorted(zip(classes.ids, classes.names, strict=True)), strict=True)
    return Classes(names, ids)
