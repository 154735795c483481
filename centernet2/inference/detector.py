"""`Detector`: loads a checkpoint or an export and predicts on images, like `DefaultPredictor`."""

import copy
import functools
import itertools
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cloudpickle
import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor, nn

from centernet2.checkpoint import load_for_inference, read_checkpoint
from centernet2.classes import Classes
from centernet2.config import Opts, validate_config
from centernet2.data.image_io import BgrImage, ImageLike, read_image
from centernet2.errors import ConfigError, DataError
from centernet2.evaluation.error_analysis import DEFAULT_THRESHOLD
from centernet2.inference.backends.base import Backend
from centernet2.inference.backends.exported import ExportedModel, find_export
from centernet2.inference.backends.torch import TorchBackend
from centernet2.inference.batching import BATCHES_PER_WINDOW, map_split_items
from centernet2.inference.loading import resolve_classes, resolve_config
from centernet2.inference.pipeline import InferencePipeline, segment_views
from centernet2.inference.reading import DecodedImage, decode_ahead, decode_for_model
from centernet2.inference.results import build_detections, build_records
from centernet2.modeling import build_detector
from centernet2.modeling.detic.vocabulary import Vocabulary
from centernet2.utils.file_io import PathLike
from centernet2.visualization.draw import draw_instances


class Detector:
    """A trained model with its preprocessing and class names. Thread-safe and picklable.

    Example:
        detector = Detector.load("runs/cells")
        instances = detector("slide.jpg", threshold=0.5)
        names = [detector.class_names[label] for label in instances.pred_classes]

    Attributes:
        thresholds: [K], the confidence thresholds with the best validation F1; 0.5 if unknown.
        training_images: as in `Checkpoint`. Evaluation excludes these images by default.
    """

    def __init__(
        self,
        model: nn.Module | Backend,
        cfg: CfgNode,
        classes: Classes,
        thresholds: Sequence[float] | None = None,
        training_images: str | None = "",
    ) -> None:
        """Wrap a model that has its weights and is in eval mode. Most callers want `load`."""
        self.model: Any = model
        self.cfg = cfg
        self.classes = classes
        self.training_images = training_images
        self.thresholds = torch.tensor(thresholds or [DEFAULT_THRESHOLD] * len(classes))
        self._backend = _build_backend(model, cfg)
        self._own_vocabulary: tuple[Vocabulary, list[float]] | None = None

    @classmethod
    def load(
        cls,
        source: PathLike,
        config: PathLike | None = None,
        opts: Opts = (),
        device: str | torch.device | None = None,
        *,
        tta: bool = False,
        tile: bool = False,
    ) -> "Detector":
        """Load a trained model for inference.

        Args:
            source: a run directory, a checkpoint, an export, or a pretrained model's zoo name.
            config: a path or a zoo name. Required only if the checkpoint stores no config.
            opts: alternating config keys and values.
            device: by default the GPU, if there is one and the model's runtime can use it.
            tta: use test-time augmentation with several sizes and horizontal flips.
            tile: detect in overlapping tiles of a large image, instead of downscaling it.
        """
        if path := find_export(source):
            if config is not None:
                raise ConfigError(f"{path} is an export, and takes no config.")
            exported = ExportedModel(path, opts, None if device is None else str(device))
            cfg, metadata = _apply_test_options(exported.cfg, tta, tile), exported.metadata
            return cls(
                exported, cfg, metadata.classes, metadata.thresholds, metadata.training_images
            )
        checkpoint = read_checkpoint(source)
        cfg = resolve_config(checkpoint, config, opts)
        if device is not None:
            cfg.MODEL.DEVICE = str(device)
        cfg = _apply_test_options(cfg, tta, tile)
        validate_config(cfg)
        model = build_detector(cfg)
        load_for_inference(model, checkpoint)
        classes = resolve_classes(checkpoint, cfg)
        detector = cls(
            model.eval(), cfg, classes, checkpoint.thresholds, checkpoint.training_images
        )
        if cfg.TEST.VOCABULARY:
            detector.set_vocabulary(cfg.TEST.VOCABULARY)
        return detector

    def set_vocabulary(self, names: PathLike | Sequence[str], embeddings: Any = None) -> None:
        """Replace the classes of a Detic model. No other thread may be calling this detector.

        Args:
            names: class names, as a list or separated by commas; "lvis" or "coco"; "all" for the
                checkpoint's classes; a `.txt` file with a name per line; or a `.npy` file of
                embeddings, whose names are in the `.txt` file of the same stem. CLIP's text
                encoder embeds the names that the checkpoint does not have.
            embeddings: an array or tensor [K, D], to use for the K `names` instead.

        Raises:
            ConfigError: the model has fixed classes, or an argument is invalid.
        """
        if self._own_vocabulary is None:
            get_vocabulary = getattr(self.model, "get_vocabulary", lambda _: None)
            if (own_vocabulary := get_vocabulary(self.classes)) is None:
                raise ConfigError(
                    "This model's classes are fixed. A vocabulary requires a Detic checkpoint, and "
                    "must be set before exporting."
                )
            self._own_vocabulary = own_vocabulary, self.thresholds.tolist()
        own_vocabulary, own_thresholds = self._own_vocabulary
        vocabulary = own_vocabulary.resolve(names, embeddings)
        model, cfg = self.model.copy_with_vocabulary(vocabulary), self.cfg.clone()
        cfg.MODEL.ROI_HEADS.update(NUM_CLASSES=len(vocabulary.classes))
        self.model, self.cfg, self.classes = model, cfg, vocabulary.classes
        threshold_by_name = dict(zip(own_vocabulary.classes.names, own_thresholds, strict=True))
        self.thresholds = torch.tensor(
            [threshold_by_name.get(name, DEFAULT_THRESHOLD) for name in self.classes.names]
        )
        self._backend = _build_backend(model, cfg)

    @property
    def class_names(self) -> list[str]:
        """The name of each value of `pred_classes`."""
        return list(self.classes.names)

    @property
    def category_ids(self) -> list[int]:
        """The training dataset's category id for each value of `pred_classes`."""
        return list(self.classes.ids)

    def __call__(self, image: ImageLike, threshold: float | Tensor | None = None) -> Instances:
        """Detect objects in an image.

        Args:
            image: a path, a file's bytes, a PIL image, an OpenCV (BGR) array, or an RGB tensor
                [C, H, W].
            threshold: the score to exceed, or one per class such as `thresholds`; by default the
                config's test threshold.

        Returns:
            On the CPU, by descending score: `pred_boxes` (x1, y1, x2, y2) in pixels after EXIF
            rotation, `scores`, `pred_classes`, and from a mask model `pred_masks` [D, H, W].
            Double Anchor R-CNN adds `pred_head_boxes`, and its boxes may leave the image.
        """
        decoded = decode_for_model(image, self.cfg)
        return build_detections(self.detect(decoded.pixels, threshold), decoded.shape)

    def predict(
        self,
        images: Iterable[ImageLike],
        threshold: float | Tensor | None = None,
        batch_size: int | None = None,
    ) -> Iterator[Instances]:
        """Yield for each image, in order, what calling the detector on it would return.

        Args:
            images: each as for calling the detector.
            threshold: as for calling the detector.
            batch_size: the maximum number of images or tiles per forward pass; by default
                TEST.BATCH_SIZE. Only inputs of one padded size share a batch, since more padding
                would change their detections. Above 1, `images` is read ahead, so give 1 for a
                live camera.
        """
        if isinstance(images, str | os.PathLike | bytes | bytearray | memoryview):
            raise TypeError("predict takes several images. For one, call the detector itself.")
        batch_size = self.get_batch_size(batch_size)
        decoded_images: Iterable[DecodedImage]
        if batch_size == 1:
            decoded_images = map(functools.partial(decode_for_model, cfg=self.cfg), images)
        else:
            decoded_images = decode_ahead(images, self.cfg, batch_size * BATCHES_PER_WINDOW)
        detect_all = functools.partial(self.detect_all, threshold=threshold, batch_size=batch_size)
        pairs = map_split_items(detect_all, decoded_images, lambda decoded: [decoded.pixels])
        return itertools.starmap(
            lambda decoded, results: build_detections(results[0], decoded.shape), pairs
        )

    def to_records(self, instances: Instances) -> list[dict[str, Any]]:
        """Return a JSON-serializable dict per detection, as in `predictions.json`.

        The keys are `class_name`, `category_id`, `score` and `box` (x1, y1, x2, y2), and if
        `instances` has them `head_box`, `mask` (COCO RLE) and `track_id` (from `track_ids`).
        """
        return build_records(instances, self.classes)

    def draw(self, image: ImageLike, instances: Instances) -> BgrImage:
        """Return a copy of `image`, as uint8 BGR [H, W, 3], with its `instances` drawn on it."""
        pixels = read_image(image, intensity_range=self.cfg.INPUT.INTENSITY_RANGE)
        if pixels.shape[:2] != tuple(instances.image_size):
            raise DataError(
                f"`image` has (height, width) {pixels.shape[:2]}, but `instances` were detected in "
                f"an image of {instances.image_size}."
            )
        return draw_instances(pixels, instances, self.classes.names, upscale=False)

    def get_batch_size(self, requested: int | None = None) -> int:
        """`requested`, or else TEST.BATCH_SIZE, or if that is 0 one that suits the device."""
        batch_size = self.cfg.TEST.BATCH_SIZE if requested is None else requested
        if batch_size < 0 or requested == 0:
            raise ConfigError(f"The batch size must be positive, not {batch_size}.")
        return self._backend.resolve_batch_size(batch_size)

    def detect(
        self,
        image: BgrImage,
        threshold: float | Tensor | None = None,
        max_detections: int | None = None,
        masks: bool = True,
        centers: Tensor | None = None,
    ) -> Instances:
        """As calling the detector, but masks stay `box_masks` [D, M, M]: probabilities in each box.

        Args:
            image: uint8 BGR [H, W, 3].
            threshold: the score to exceed, or one per class.
            max_detections: per image, by default the config's; negative for no limit.
            masks: False skips the mask head.
            centers: for keypoint triplets, [M, 3] rows of x, y and class to use as the centers.
        """
        thresholds = self._expand_threshold(threshold)
        pipeline = InferencePipeline(
            self._backend, self.cfg, thresholds, max_detections, masks, centers
        )
        batches_tiles = self.cfg.TEST.TILE.ENABLED and centers is None
        return next(pipeline.run([image], self.get_batch_size() if batches_tiles else 1))

    def detect_all(
        self,
        images: Iterable[BgrImage],
        threshold: float | Tensor | None = None,
        max_detections: int | None = None,
        masks: bool = True,
        batch_size: int | None = None,
    ) -> Iterator[Instances]:
        """`detect` for each of `images`, batched as in `predict`. They must not share a buffer."""
        thresholds = self._expand_threshold(threshold)
        pipeline = InferencePipeline(self._backend, self.cfg, thresholds, max_detections, masks)
        return pipeline.run(images, self.get_batch_size(batch_size))

    def segment(self, image: BgrImage, instances: Instances) -> Tensor:
        """Return the `box_masks` [D, M, M] of given `pred_boxes` and `pred_classes`."""
        return segment_views(self._backend, self.cfg, image, instances)

    def __copy__(self) -> "Detector":
        """Share the model and its backend, which `__getstate__` would copy."""
        detector = object.__new__(type(self))
        vars(detector).update(vars(self))
        return detector

    def __getstate__(self) -> bytes:
        """Serialize here, since `multiprocessing` would open a file descriptor for each weight."""
        return cloudpickle.dumps(vars(self) | {"_backend": None})

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))
        self._backend = _build_backend(self.model, self.cfg)

    def _expand_threshold(self, threshold: float | Tensor | None) -> Tensor | None:
        if threshold is None:
            return None
        if isinstance(threshold, int | float) and not 0 <= threshold <= 1:
            raise ConfigError(f"The threshold is a score from 0 to 1, not {threshold}.")
        return torch.as_tensor(threshold, dtype=torch.float32).expand(len(self.classes))


def resolve_detector(
    model: PathLike | Detector,
    config: PathLike | None,
    opts: Opts,
    device: str | None,
    tta: bool,
    tile: bool,
    batch_size: int | None = None,
) -> Detector:
    """Load `model` with `Detector.load`'s arguments, or return a copy of a loaded one."""
    if not isinstance(model, Detector):
        model = Detector.load(model, config, opts, device, tta=tta, tile=tile)
    elif config is not None or opts or device is not None:
        raise ConfigError("A loaded Detector takes no config, opts or device. Give them to `load`.")
    detector = copy.copy(model)
    detector.cfg = _apply_test_options(model.cfg, tta, tile, model.get_batch_size(batch_size))
    return detector


def _build_backend(model: nn.Module | Backend, cfg: CfgNode) -> Backend:
    return model if isinstance(model, Backend) else TorchBackend(model, cfg)


def _apply_test_options(cfg: CfgNode, tta: bool, tile: bool, batch_size: int = 0) -> CfgNode:
    cfg = cfg.clone()
    cfg.defrost()
    cfg.TEST.AUG.ENABLED |= tta
    cfg.TEST.TILE.ENABLED |= tile
    cfg.TEST.BATCH_SIZE = batch_size or cfg.TEST.BATCH_SIZE
    cfg.freeze()
    return cfg
