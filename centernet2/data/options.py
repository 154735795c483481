"""The options that determine how a dataset's annotations are loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from detectron2.config import CfgNode

from centernet2.data.class_mapping import ClassMapping
from centernet2.errors import ConfigError

_EXIF_MODES = ("auto", "apply", "ignore")


@dataclass(frozen=True)
class DatasetOptions:
    """Options for loading a dataset. A model stores them, so that evaluation repeats them.

    Attributes:
        rename: old class name to new name. Classes with the same new name are merged.
        drop: names of the classes whose objects become background.
        visible_bodies: use CrowdHuman's visible boxes instead of its full-body boxes.
        exif: "apply" if the annotations refer to the images after their EXIF rotation, "ignore"
            if they refer to the stored pixels, or "auto" to infer this from the dataset.
    """

    rename: Mapping[str, str] = field(default_factory=dict)
    drop: Sequence[str] = ()
    visible_bodies: bool = False
    exif: str = "auto"

    def __post_init__(self) -> None:
        if self.exif not in _EXIF_MODES:
            raise ConfigError(
                f"`--exif` and DATASETS.EXIF must be one of {_EXIF_MODES}, got {self.exif!r}."
            )

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "DatasetOptions":
        """Read the options from `cfg.DATASETS` and `cfg.INPUT.VISIBLE_BODIES`."""
        pairs = cfg.DATASETS.RENAME
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise ConfigError("DATASETS.RENAME must be a list of [old name, new name] pairs.")
        return cls(
            rename={str(old): str(new) for old, new in pairs},
            drop=tuple(map(str, cfg.DATASETS.DROP)),
            visible_bodies=cfg.INPUT.VISIBLE_BODIES,
            exif=cfg.DATASETS.EXIF,
        )

    @property
    def class_mapping(self) -> ClassMapping:
        return ClassMapping(self.rename, self.drop)


DEFAULT_DATASET_OPTIONS = DatasetOptions()
