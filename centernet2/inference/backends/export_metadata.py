"""The JSON metadata that an exported model stores beside its graph."""

from pathlib import Path
from typing import Literal

import msgspec
from detectron2.config import CfgNode

from centernet2.checkpoint.format import validate_class_lists
from centernet2.classes import Classes
from centernet2.config import KeyPolicy, get_value, has_policy, is_rgb
from centernet2.errors import WeightsError
from centernet2.modeling.spec import get_detector_spec

FORMAT_VERSION = 1
METADATA_KEY = "centernet2"


class ResizeParams(msgspec.Struct):
    """Resize by the largest scale within both limits, in pixels. `short_side=0` disables it."""

    short_side: int
    long_side: int
    rounding: Literal["nearest", "down"]


class ExportMetadata(msgspec.Struct, kw_only=True):
    """What a program needs to preprocess images and interpret outputs.

    Attributes:
        thresholds: per class, the score threshold with the best F1 on the validation split.
        test_threshold: the config's score threshold, which evaluation uses.
        max_detections: per image; negative for no limit.
        tile_size: if positive, the model detects in tiles with this side in image pixels.
        intensity_range: the values of 16-bit and float images that become 0 and 255, if known.
        config: the config keys that affect inference, as YAML.
        training_images: as in `Checkpoint`.
    """

    format_version: int
    class_names: list[str]
    category_ids: list[int]
    thresholds: list[float]
    test_threshold: float
    max_detections: int = msgspec.field(name="most_detections")
    channel_order: Literal["BGR", "RGB"] = msgspec.field(name="colour_order")
    resize: ResizeParams
    tile_size: int = 0
    intensity_range: tuple[float, ...] = ()
    config: str
    training_images: str | None = None

    def __post_init__(self) -> None:
        validate_class_lists(self.class_names, self.category_ids, self.thresholds)

    @classmethod
    def from_config(
        cls, cfg: CfgNode, classes: Classes, thresholds: list[float], training_images: str | None
    ) -> "ExportMetadata":
        """Describe the model of `cfg`, given its `classes` and per-class score `thresholds`."""
        spec, input_cfg = get_detector_spec(cfg), cfg.INPUT
        is_square = input_cfg.TEST_INPUT_TYPE == "square" and input_cfg.MIN_SIZE_TEST != 0
        return cls(
            format_version=FORMAT_VERSION,
            class_names=list(classes.names),
            category_ids=list(classes.ids),
            thresholds=thresholds,
            test_threshold=get_value(cfg, spec.score_threshold_key),
            max_detections=get_value(cfg, spec.max_detections_key),
            channel_order="RGB" if is_rgb(cfg) else "BGR",
            resize=ResizeParams(input_cfg.TEST_SIZE, input_cfg.TEST_SIZE, "down")
            if is_square
            else ResizeParams(input_cfg.MIN_SIZE_TEST, input_cfg.MAX_SIZE_TEST, "nearest"),
            tile_size=cfg.TEST.TILE.SIZE if cfg.TEST.TILE.ENABLED else 0,
            intensity_range=tuple(input_cfg.INTENSITY_RANGE),
            config=_select_inference_config(cfg).dump(),
            training_images=training_images,
        )

    @classmethod
    def from_json(cls, text: str | None, path: Path) -> "ExportMetadata":
        """Parse the metadata `text` of the model at `path`.

        Raises:
            WeightsError: `text` is None, is corrupt, or has another format version.
        """
        if text is None:
            raise WeightsError(f"{path} was not written by `centernet2 export`.")
        try:
            version = msgspec.json.decode(text, type=_VersionHeader).format_version
            if version == FORMAT_VERSION:
                return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise WeightsError(f"The metadata in {path} is corrupt: {error}") from None
        raise WeightsError(
            f"{path} has export format {version}, but this version of centernet2 reads format "
            f"{FORMAT_VERSION}. Upgrade centernet2."
        )

    @property
    def classes(self) -> Classes:
        return Classes(tuple(self.class_names), tuple(self.category_ids))

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class _VersionHeader(msgspec.Struct):
    format_version: int


def _select_inference_config(node: CfgNode, prefix: str = "") -> CfgNode:
    """Exports are distributed, so they must not disclose local paths or dataset names."""
    selected = CfgNode()
    for name, value in node.items():
        key = prefix + name
        if isinstance(value, CfgNode):
            if child := _select_inference_config(value, f"{key}."):
                selected[name] = child
        elif has_policy(key, KeyPolicy.INFERENCE) and not has_policy(key, KeyPolicy.LOCAL_PATH):
            selected[name] = value
    return selected
