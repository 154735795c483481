"""Which config keys are data-dependent, inherited by fine-tuning, exported, and so on."""

from enum import Flag, auto
from fnmatch import fnmatchcase
from typing import Any

from detectron2.config import CfgNode

from centernet2.config.queries import flatten_config


class KeyPolicy(Flag):
    """How a config key is treated when a config is merged, stored or reused.

    Attributes:
        DATA_DEPENDENT: set from the training data, or defines the meaning of the logits. A
            checkpoint's value replaces that of a config given with it, unless the user set it.
        RUN_SPECIFIC: reset to its default when a new run fine-tunes a checkpoint.
        MACHINE_SPECIFIC: reset to its default whenever a stored config is restored.
        EXECUTION_MODE: changes detections only by rounding, so it may differ when `submit` resumes.
        LOCAL_PATH: may contain paths. Exports omit it, shared checkpoints keep only file names,
            and it may differ when `submit` resumes.
        INFERENCE: stored in an export.
        EXPORT_OVERRIDABLE: takes effect outside an exported graph, so it can be set on loading.
        NULLABLE: may be None.
        CUSTOM_OPTIMIZER, CUSTOM_LOADER, CUSTOM_LOOP: implemented by this package's optimizer,
            training data loader or training loop, and not by Detectron2's.
    """

    DATA_DEPENDENT = auto()
    RUN_SPECIFIC = auto()
    MACHINE_SPECIFIC = auto()
    EXECUTION_MODE = auto()
    LOCAL_PATH = auto()
    INFERENCE = auto()
    EXPORT_OVERRIDABLE = auto()
    NULLABLE = auto()
    CUSTOM_OPTIMIZER = auto()
    CUSTOM_LOADER = auto()
    CUSTOM_LOOP = auto()


CLASS_COUNT_KEYS = tuple(
    f"MODEL.{node}.NUM_CLASSES"
    for node in ("ROI_HEADS", "CENTERNET", "TRIPLETS", "RETINANET", "POINT_HEAD")
)

_P = KeyPolicy
_CLASS_MAPPING = _P.DATA_DEPENDENT | _P.RUN_SPECIFIC | _P.INFERENCE | _P.CUSTOM_LOADER
# A key has the policies of every glob pattern that it matches.
_POLICIES_BY_PATTERN = {
    **dict.fromkeys(CLASS_COUNT_KEYS, _P.DATA_DEPENDENT),
    "OUTPUT_DIR": _P.LOCAL_PATH,
    "MODEL.*": _P.INFERENCE,
    "MODEL.DEVICE": _P.MACHINE_SPECIFIC | _P.EXECUTION_MODE | _P.EXPORT_OVERRIDABLE,
    "MODEL.WEIGHTS": _P.LOCAL_PATH,
    "MODEL.ROI_BOX_HEAD.CAT_FREQ_PATH": _P.LOCAL_PATH,
    "MODEL.ROI_BOX_HEAD.CLASS_LOSS": _P.DATA_DEPENDENT,
    "MODEL.ROI_BOX_HEAD.USE_*_LOSS": _P.DATA_DEPENDENT,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": _P.DATA_DEPENDENT,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_IMAGE_LABELS": _P.DATA_DEPENDENT,
    "MODEL.ROI_BOX_HEAD.SEESAW_TEMPERATURE": _P.DATA_DEPENDENT,
    "MODEL.ROI_BOX_HEAD.ZEROSHOT_WEIGHT_PATH": _P.LOCAL_PATH,
    "MODEL.ROI_BOX_HEAD.USE_ZEROSHOT_CLS": _P.CUSTOM_LOOP,
    "MODEL.TEST_CLASSIFIERS": _P.LOCAL_PATH,
    "INPUT.*": _P.INFERENCE,
    "INPUT.*_SIZE_TEST": _P.DATA_DEPENDENT | _P.EXPORT_OVERRIDABLE,
    "INPUT.TEST_SIZE": _P.DATA_DEPENDENT | _P.EXPORT_OVERRIDABLE,
    "INPUT.INTENSITY_RANGE": _P.DATA_DEPENDENT | _P.EXPORT_OVERRIDABLE | _P.CUSTOM_LOADER,
    "INPUT.TEST_INPUT_TYPE": _P.EXPORT_OVERRIDABLE,
    "INPUT.VISIBLE_BODIES": _P.DATA_DEPENDENT,
    "INPUT.TILE_SIZE": _P.CUSTOM_LOADER,
    "INPUT.CUSTOM_AUG": _P.CUSTOM_LOADER,
    "INPUT.*_PROB": _P.CUSTOM_LOADER,
    "INPUT.*_JITTER": _P.CUSTOM_LOADER,
    "INPUT.LIGHTING": _P.CUSTOM_LOADER,
    "INPUT.MIN_VISIBILITY": _P.CUSTOM_LOADER,
    "DATASETS.*": _P.EXPORT_OVERRIDABLE,
    "DATASETS.RENAME": _CLASS_MAPPING,
    "DATASETS.DROP": _CLASS_MAPPING,
    "DATASETS.EXIF": _P.DATA_DEPENDENT | _P.RUN_SPECIFIC | _P.CUSTOM_LOADER,
    "DATASETS.EXTRA": _P.RUN_SPECIFIC | _P.CUSTOM_LOADER | _P.LOCAL_PATH,
    "DATASETS.TRAIN": _P.LOCAL_PATH,
    "DATASETS.TEST": _P.LOCAL_PATH,
    "DATASETS.PROPOSAL_FILES_*": _P.LOCAL_PATH,
    "DATASETS.IMAGE_LABELS": _P.RUN_SPECIFIC | _P.CUSTOM_LOADER | _P.LOCAL_PATH,
    "SOLVER.BIAS_LR_FACTOR": _P.NULLABLE,
    "SOLVER.WEIGHT_DECAY_*": _P.NULLABLE,
    "SOLVER.OPTIMIZER": _P.CUSTOM_OPTIMIZER,
    "SOLVER.BACKBONE_LR_FACTOR": _P.CUSTOM_OPTIMIZER,
    "SOLVER.LAYER_LR_DECAY": _P.CUSTOM_OPTIMIZER,
    "SOLVER.NO_WEIGHT_DECAY": _P.CUSTOM_OPTIMIZER,
    "SOLVER.ACCUMULATION": _P.CUSTOM_LOOP,
    "SOLVER.ALTERNATING": _P.CUSTOM_LOOP,
    "SOLVER.EMA_DECAY": _P.CUSTOM_LOOP,
    "SOLVER.MAX_MINUTES": _P.CUSTOM_LOOP | _P.RUN_SPECIFIC,
    "SOLVER.PATIENCE": _P.CUSTOM_LOOP | _P.RUN_SPECIFIC,
    "SOLVER.TRAIN_ITER": _P.CUSTOM_LOOP | _P.RUN_SPECIFIC,
    "TEST.*": _P.INFERENCE,
    "TEST.AMP": _P.EXECUTION_MODE,
    "TEST.COMPILE": _P.EXECUTION_MODE,
    "TEST.BATCH_SIZE": _P.EXECUTION_MODE | _P.MACHINE_SPECIFIC,
    "TEST.CUDA_GRAPHS": _P.EXECUTION_MODE | _P.MACHINE_SPECIFIC | _P.NULLABLE,
    "TEST.AUG.FLIP": _P.DATA_DEPENDENT,
    "MODEL.TRIPLETS.FLIP_TEST": _P.DATA_DEPENDENT,
    "TEST.DETECTIONS_PER_IMAGE": _P.DATA_DEPENDENT,
    "TEST.EVAL_PERIOD": _P.RUN_SPECIFIC,
    "TEST.TILE.*": _P.DATA_DEPENDENT | _P.EXPORT_OVERRIDABLE,
    "TEST.VOCABULARY": _P.RUN_SPECIFIC | _P.LOCAL_PATH,
    "TEST.BOUNDARY_AP": _P.EXPORT_OVERRIDABLE,
    "TEST.CROWD": _P.EXPORT_OVERRIDABLE,
    "TEST.FALSE_DISCOVERY": _P.EXPORT_OVERRIDABLE,
}


def has_policy(key: str, policy: KeyPolicy) -> bool:
    """Return whether the dotted `key` has any of the flags in `policy`."""
    return any(
        flags.value & policy.value and fnmatchcase(key, pattern)
        for pattern, flags in _POLICIES_BY_PATTERN.items()
    )


def select_values(cfg: CfgNode, policy: KeyPolicy) -> dict[str, Any]:
    """Return the values of `cfg` that have any of the flags in `policy`, by dotted key."""
    return {key: value for key, value in flatten_config(cfg).items() if has_policy(key, policy)}


def select_result_values(cfg: CfgNode) -> dict[str, Any]:
    """Return the values that determine a model's detections on any machine, by dotted key."""
    return {
        key: value
        for key, value in select_values(cfg, KeyPolicy.INFERENCE).items()
        if not has_policy(key, KeyPolicy.EXECUTION_MODE | KeyPolicy.LOCAL_PATH)
    }
