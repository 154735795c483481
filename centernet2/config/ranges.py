"""The valid range of every numeric config key."""

import functools
import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from detectron2.config import CfgNode

from centernet2.config.defaults import get_default_config
from centernet2.config.queries import flatten_config
from centernet2.errors import ConfigError


@dataclass(frozen=True)
class Range:
    """The valid values of a number, or of each number in a list, which may be nested.

    Attributes:
        low, high: the bounds. Infinite values are invalid, unless `high` is None.
        brackets: as in interval notation; "[" and "]" include their bound.
        is_integer: whether fractions are invalid. `CfgNode` checks this only outside lists.
        is_nonzero: whether 0 is invalid.
        lengths: the valid lengths of the innermost lists; None for any length but 0.
        is_ascending: whether the innermost lists must be sorted.
    """

    low: float = -math.inf
    high: float | None = math.inf
    brackets: str = "[]"
    is_integer: bool = False
    is_nonzero: bool = False
    lengths: range | tuple[int, ...] | None = None
    is_ascending: bool = False

    def find_violation(self, value: Any) -> str | None:
        """Return the requirement that `value` does not meet, or None if it is valid."""
        return next(self._iterate_violations(value), None)

    def _iterate_violations(self, value: Any) -> Iterator[str]:
        if isinstance(value, list | tuple):
            for item in value:
                yield from self._iterate_violations(item)
            if any(isinstance(item, list | tuple) for item in value):
                return
            if self.lengths is None and not value:
                yield f"a non-empty list of numbers that are {self._describe_bounds()}"
            if self.lengths is not None and len(value) not in self.lengths:
                yield f"a list of {self.lengths[-1]} numbers"
            if self.is_ascending and sorted(value) != list(value):
                yield "in ascending order"
        elif not _is_number(value):
            yield "numeric"
        elif not abs(value) < math.inf and self.high is not None:
            yield "finite"
        elif self.is_integer and not isinstance(value, numbers.Integral):
            yield "an integer"
        elif self.is_nonzero and value == 0:
            yield "nonzero"
        elif not self._contains(value):
            yield self._describe_bounds()

    def _contains(self, value: float) -> bool:
        high = math.inf if self.high is None else self.high
        is_above_low = value >= self.low if self.brackets[0] == "[" else value > self.low
        return is_above_low and (value <= high if self.brackets[1] == "]" else value < high)

    def _describe_bounds(self) -> str:
        lower = f"at least {self.low}" if self.brackets[0] == "[" else "positive"
        if self.high in (None, math.inf):
            return "finite" if self.low == -math.inf else lower
        if self.low == -math.inf:
            return f"at most {self.high}"
        if self.high > 1:
            return f"{lower} and at most {self.high}"
        return f"in {self.brackets[0]}{self.low}, {self.high}{self.brackets[1]}"


_ANY_LENGTH = range(2**31)
_FINITE = Range()
_NON_NEGATIVE = Range(0)
_POSITIVE = Range(0, brackets="(]")
_FRACTION = Range(0, 1)
_BELOW_ONE = Range(0, 1, "[)")
_ABOVE_ZERO = Range(0, 1, "(]")
_OPEN_FRACTION = Range(0, 1, "()")
# The upper bounds exceed any practical value, and catch those that overflow or cannot be allocated.
_COUNT = Range(0, 2**31 - 1, "(]", is_integer=True)
_LIMIT = Range(high=2**31 - 1, is_nonzero=True)  # Negative for no limit.
_SIZE = Range(0, 2**16, "(]", is_integer=True)  # Of an image or a layer.
_OPTIONAL_SIZE = replace(_SIZE, brackets="[]")
_DEPTH = Range(0, 1024)
_PERIOD = Range(-1)
_SCALE_RANGE = Range(0, 100, "(]", lengths=(2,), is_ascending=True)

# A key has the range of the last glob pattern that it matches.
_RANGES_BY_PATTERN = {
    # --- General rules ---
    "*_WEIGHT": _NON_NEGATIVE,
    "*_FACTOR": _NON_NEGATIVE,
    "*_BETA": _NON_NEGATIVE,
    "*GAMMA": _NON_NEGATIVE,
    "*TEMPERATURE": _NON_NEGATIVE,
    "*_PROB": _FRACTION,
    "*_FRACTION": _FRACTION,
    "*_IOU": _FRACTION,
    "*_THRESH": _FRACTION,
    "*.NMS_TH*": _FRACTION,
    "*.SCORE_THRESH_TEST": _FRACTION,
    "*PRIOR_PROB": _OPEN_FRACTION,
    "*.IOU_THRESHOLDS": replace(_ABOVE_ZERO, is_ascending=True),
    "*.IOU_LABELS": Range(-1, 1, is_integer=True),
    "*.BBOX_REG_WEIGHTS": replace(_POSITIVE, lengths=(5, 4)),  # Rotated boxes have five.
    "*ASPECT_RATIOS": _POSITIVE,
    "*TOPK*": _COUNT,
    "*NUM_CLASSES": Range(0, 2**20, "(]"),
    "*_POINTS": _COUNT,
    "*.BATCH_SIZE_PER_IMAGE": _COUNT,
    "*CHANNELS": _SIZE,
    "*_DIM": _SIZE,
    "*_RESOLUTION": _SIZE,
    "*STRIDE": _SIZE,
    "*NUM_GROUPS": _SIZE,
    "*.DEPTH": _SIZE,
    "*.NUM_*CONVS": _DEPTH,
    "*.NUM_CONV": _DEPTH,
    "*.NUM_FC": _DEPTH,
    "*.POOLER_SAMPLING_RATIO": Range(-1, 1024),
    "*PERIOD": _PERIOD,
    "*SCALE_RANGE": _SCALE_RANGE,
    # --- Top level and data loading ---
    # NumPy accepts 32 bits, and each rank adds its index.
    "SEED": Range(high=2**32 - 2**16),
    "VERSION": _POSITIVE,
    "GLOBAL.HACK": _FINITE,
    "DATALOADER.NUM_WORKERS": Range(0, 1024),
    "DATALOADER.FEATURE_CACHE.*": _POSITIVE,
    "DATALOADER.REPEAT_THRESHOLD": _NON_NEGATIVE,
    # --- Input ---
    "INPUT.MIN_SIZE_*": _OPTIONAL_SIZE,  # 0 disables resizing.
    "INPUT.MAX_SIZE_*": _POSITIVE,
    "INPUT.TRAIN_SIZE": _SIZE,
    "INPUT.TEST_SIZE": _SIZE,
    "INPUT.TILE_SIZE": _OPTIONAL_SIZE,
    "INPUT.FIT_SIZE_RANGE": replace(_SIZE, lengths=(0, 2), is_ascending=True),
    "INPUT.CROP.SIZE": replace(_POSITIVE, lengths=(2,)),
    "INPUT.CROP.SINGLE_CATEGORY_MAX_AREA": _FRACTION,
    "INPUT.*_JITTER": _FRACTION,
    "INPUT.ASPECT_RATIO_JITTER": Range(1, 100),
    "INPUT.MIN_VISIBILITY": _FRACTION,
    "INPUT.INTENSITY_RANGE": Range(lengths=(0, 2), is_ascending=True),
    "INPUT.LIGHTING": _NON_NEGATIVE,
    "MODEL.PIXEL_MEAN": Range(lengths=(3,)),
    "MODEL.PIXEL_STD": replace(_POSITIVE, lengths=(3,)),
    # --- Backbones ---
    "MODEL.BACKBONE.FREEZE_AT": Range(-1),
    "MODEL.BIFPN.NUM_*": _SIZE,
    "MODEL.DLA.NUM_LAYERS": _SIZE,
    "MODEL.RESNETS.RES5_DILATION": Range(1, 2),
    "MODEL.RESNETS.WIDTH_PER_GROUP": _SIZE,
    "MODEL.VIT.OUT_BLOCKS": Range(is_integer=True, lengths=_ANY_LENGTH),
    "MODEL.VIT.FREEZE_BLOCKS": _DEPTH,
    "MODEL.VIT.MIXER_CHANNELS": _OPTIONAL_SIZE,
    "MODEL.VIT.DROP_PATH_RATE": _BELOW_ONE,
    # --- Dense heads ---
    "MODEL.ANCHOR_GENERATOR.SIZES": _POSITIVE,
    "MODEL.ANCHOR_GENERATOR.ANGLES": _FINITE,
    "MODEL.ANCHOR_GENERATOR.OFFSET": _BELOW_ONE,
    "MODEL.PROPOSAL_GENERATOR.MIN_SIZE": _NON_NEGATIVE,
    "MODEL.RPN.BOUNDARY_THRESH": Range(-1),
    "MODEL.RPN.CONV_DIMS": replace(_SIZE, low=-1, brackets="[]", is_nonzero=True),
    "*FOCAL*_ALPHA": Range(high=1),  # Negative disables the weighting.
    "MODEL.CENTERNET.FPN_STRIDES": replace(_SIZE, is_ascending=True),
    "MODEL.CENTERNET.SOI": Range(0, None, lengths=(2,), is_ascending=True),
    "MODEL.CENTERNET.HM_MIN_OVERLAP": _BELOW_ONE,
    "MODEL.CENTERNET.MIN_RADIUS": _NON_NEGATIVE,
    "MODEL.CENTERNET.MORE_POS_THRESH": _NON_NEGATIVE,
    "MODEL.CENTERNET.SIGMOID_CLAMP": Range(0, 0.5, "()"),
    "MODEL.CENTERNET.IGNORE_HIGH_FP": Range(high=1),
    "MODEL.CENTERNET.INFERENCE_TH": _FRACTION,
    "MODEL.CENTERNET.POST_NMS_TOPK_TEST": _LIMIT,
    "MODEL.TRIPLETS.TOP_K": _SIZE,
    "MODEL.TRIPLETS.MAX_PAIRS": _COUNT,
    "MODEL.TRIPLETS.EMBEDDING_THRESH": _POSITIVE,
    "MODEL.TRIPLETS.AUG_SCALES": Range(0, 100, "(]"),
    # --- RoI heads ---
    "MODEL.ROI_BOX_CASCADE_HEAD.IOUS": _ABOVE_ZERO,
    "MODEL.ROI_BOX_HEAD.EQL_FREQ_CAT": _NON_NEGATIVE,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CAT": _COUNT,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": _NON_NEGATIVE,
    "MODEL.ROI_BOX_HEAD.SEESAW_[PQ]": _NON_NEGATIVE,
    "MODEL.RFCN.BINS": Range(0, 64, "(]"),
    "MODEL.DOUBLE_ANCHOR.HEAD_ANCHOR_SIZES": _POSITIVE,
    "MODEL.DOUBLE_ANCHOR.BODY_SCORE_WEIGHT": _FRACTION,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": _SIZE,
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": _SIZE,
    "MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE": _NON_NEGATIVE,
    "MODEL.POINT_HEAD.OVERSAMPLE_RATIO": Range(1),
    "MODEL.POINT_HEAD.IMPORTANCE_SAMPLE_RATIO": _FRACTION,
    "MODEL.POINT_HEAD.SUBDIVISION_STEPS": Range(0, 16),
    "MODEL.IMPLICIT_POINTREND.PARAMS_L2_REGULARIZER": _NON_NEGATIVE,
    "MODEL.SEM_SEG_HEAD.IGNORE_VALUE": _FINITE,
    "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT": _NON_NEGATIVE,
    # --- Detic ---
    "MODEL.ROI_BOX_HEAD.NORM_TEMP": _POSITIVE,
    "MODEL.ROI_BOX_HEAD.WS_NUM_PROPS": _COUNT,
    "MODEL.NUM_SAMPLE_CATS": _COUNT,
    "MODEL.TIMM.OUT_LEVELS": Range(1, 5, is_integer=True, is_ascending=True),
    "MODEL.SWIN.OUT_FEATURES": Range(0, 3, is_integer=True, is_ascending=True),
    "DATALOADER.DATASET_RATIO": replace(_SIZE, lengths=(2,)),
    "DATALOADER.DATASET_INPUT_SIZE": replace(_SIZE, lengths=(2,)),
    "DATALOADER.DATASET_INPUT_SCALE": _SCALE_RANGE,
    # --- Solver ---
    "SOLVER.MAX_ITER": _POSITIVE,
    "SOLVER.TRAIN_ITER": _FINITE,
    "SOLVER.MAX_MINUTES": _NON_NEGATIVE,
    "SOLVER.IMS_PER_BATCH": _SIZE,
    "SOLVER.ACCUMULATION": _SIZE,
    "SOLVER.REFERENCE_WORLD_SIZE": _OPTIONAL_SIZE,
    "SOLVER.BASE_LR*": _NON_NEGATIVE,
    "SOLVER.MOMENTUM": _BELOW_ONE,
    "SOLVER.WEIGHT_DECAY*": _NON_NEGATIVE,
    "SOLVER.WEIGHT_DECAY_BIAS": _NON_NEGATIVE,
    "SOLVER.LAYER_LR_DECAY": _ABOVE_ZERO,
    "SOLVER.EMA_DECAY": _BELOW_ONE,
    "SOLVER.STEPS": Range(0, is_ascending=True, lengths=_ANY_LENGTH),
    "SOLVER.NUM_DECAYS": _NON_NEGATIVE,
    "SOLVER.WARMUP_ITERS": _NON_NEGATIVE,
    "SOLVER.PATIENCE": _NON_NEGATIVE,
    "SOLVER.ALTERNATING_SHARES": replace(_POSITIVE, lengths=(4,)),
    "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": _POSITIVE,
    "SOLVER.CLIP_GRADIENTS.NORM_TYPE": replace(_POSITIVE, high=None),
    # --- Inference ---
    "TEST.DETECTIONS_PER_IMAGE": _LIMIT,
    "TEST.BATCH_SIZE": _OPTIONAL_SIZE,
    "TEST.EVALUATIONS": _NON_NEGATIVE,
    "TEST.TILE.SIZE": _OPTIONAL_SIZE,
    "TEST.TILE.LEVELS": _COUNT,
    "TEST.AUG.MIN_SIZES": _SIZE,
    "TEST.AUG.MAX_SIZE": _POSITIVE,
    "TEST.KEYPOINT_OKS_SIGMAS": replace(_POSITIVE, lengths=_ANY_LENGTH),
    "TEST.PRECISE_BN.NUM_ITER": _POSITIVE,
}


def validate_config(cfg: CfgNode) -> None:
    """Raise `ConfigError` if a value of `cfg` is out of range, or its device cannot hold data."""
    for key, value in flatten_config(cfg).items():
        validate_value(key, value, "the config")
    if cfg.MODEL.DEVICE.partition(":")[0] == "meta":
        raise ConfigError("MODEL.DEVICE (--device) is 'meta', whose tensors have no values.")


def validate_value(key: str, value: Any, source: str) -> None:
    """Raise `ConfigError` if `value` is out of range for the dotted `key`.

    Args:
        source: the origin of `value`, for the error message.
    """
    if value is None or (valid_range := get_range(key)) is None:
        return
    default = _get_default_values()[key]
    # Detectron2's anchor generator also accepts one flat list for all levels.
    if _get_depth(value) != _get_depth(default) and "ANCHOR" not in key:
        requirement: str | None = f"a value like {default!r}"
    else:
        requirement = valid_range.find_violation(value)
    if requirement:
        raise ConfigError(f"{key} must be {requirement}, but is {value!r} in {source}.")


@functools.cache
def get_range(key: str) -> Range | None:
    """Return the range of the dotted `key`, or None if it is not numeric or is a user's key."""
    default = _get_default_values().get(key, "")
    if not is_numeric(default):
        # An empty list or None has no element type, so only the exact key identifies it as numeric.
        return _RANGES_BY_PATTERN.get(key) if key in _get_default_values() else None
    patterns = (pattern for pattern in reversed(_RANGES_BY_PATTERN) if fnmatchcase(key, pattern))
    return _RANGES_BY_PATTERN.get(next(patterns, ""))


def is_numeric(value: Any) -> bool:
    """Return whether `value` is a number, or a non-empty list of numbers, which may be nested."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_numeric, value))
    return _is_number(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _get_depth(value: Any) -> int:
    return 1 + max(map(_get_depth, value), default=0) if isinstance(value, list | tuple) else 0


@functools.cache
def _get_default_values() -> dict[str, Any]:
    return flatten_config(get_default_config())
