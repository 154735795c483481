"""Detic's meta-architecture, whose classes can be replaced without training."""

import copy
from pathlib import Path
from typing import Any, TypeVar

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from torch import Tensor, nn

from centernet2.checkpoint import Checkpoint
from centernet2.classes import Classes
from centernet2.errors import ConfigError
from centernet2.modeling.detic.predictor import ZeroShotClassifier, convert_to_classifier_weight
from centernet2.modeling.detic.roi_heads import TRAINABLE_EMBEDDINGS
from centernet2.modeling.detic.vocabulary import (
    Vocabulary,
    get_published_classes,
    read_embeddings,
)
from centernet2.modeling.two_stage.meta_arch import CenterNet2
from centernet2.utils.logging import logger

ModuleT = TypeVar("ModuleT", bound=nn.Module)


@META_ARCH_REGISTRY.register()
class CustomRCNN(CenterNet2):
    """`CenterNet2`, with access to the embeddings of its S `ZeroShotClassifier`s, if it has any."""

    def get_vocabulary(self, classes: Classes) -> Vocabulary | None:
        """Return the embeddings, as those of `classes`; None if the classifiers are linear."""
        weights = [module.zs_weight for module in self._get_classifiers().values()]
        return Vocabulary.from_weights(classes, weights) if weights else None

    def copy_with_vocabulary(self, vocabulary: Vocabulary) -> "CustomRCNN":
        """Return a model for inference that detects `vocabulary`, and shares all other weights."""
        model, num_classes = _copy_module(self), len(vocabulary.classes)
        model.roi_heads = heads = _copy_module(self.roi_heads)
        if heads.mask_on and getattr(heads.mask_head.predictor, "out_channels", None) != 1:
            raise ConfigError(
                "To change the vocabulary of a model with per-class masks, set MODEL.MASK_ON False."
            )
        heads.num_classes = num_classes
        heads.box_predictor = nn.ModuleList(map(_copy_module, heads.box_predictor))
        for predictor, embeddings in zip(heads.box_predictor, vocabulary.embeddings, strict=True):
            predictor.cls_score = classifier = _copy_module(predictor.cls_score)
            predictor.class_loss = _copy_module(predictor.class_loss)
            predictor.num_classes = predictor.class_loss.num_classes = num_classes
            if predictor.freq_weight is not None:
                predictor.freq_weight = predictor.freq_weight.new_ones(num_classes)
            weight = convert_to_classifier_weight(embeddings).to(classifier.zs_weight)
            del classifier.zs_weight
            classifier.register_buffer("zs_weight", weight)
        return model.train(self.training)

    @torch.no_grad()
    def initialize_classes(
        self, cfg: CfgNode, classes: Classes, checkpoint: Checkpoint | None
    ) -> None:
        """Set the embeddings for training, from `ZEROSHOT_WEIGHT_PATH` or else by class name.

        Args:
            cfg: this model's config.
            classes: those of the training set.
            checkpoint: the weights that were loaded, if any. Classes that it has keep their
                embeddings.
        """
        classifiers = self._get_classifiers()
        if not classifiers:
            return
        head_cfg = cfg.MODEL.ROI_BOX_HEAD
        source = _read_checkpoint_vocabulary(checkpoint, list(classifiers)) or Vocabulary(
            Classes((), ()), [torch.zeros(0, head_cfg.ZEROSHOT_WEIGHT_DIM)] * len(classifiers)
        )
        embeddings = _read_configured_embeddings(head_cfg.ZEROSHOT_WEIGHT_PATH, len(classes))
        vocabulary = source.select(classes.names, embeddings, allows_random=True)
        for classifier, rows in zip(classifiers.values(), vocabulary.embeddings, strict=True):
            classifier.zs_weight.copy_(convert_to_classifier_weight(rows))

    def _get_classifiers(self) -> dict[str, ZeroShotClassifier]:
        modules = self.named_modules()
        return {name: item for name, item in modules if isinstance(item, ZeroShotClassifier)}


def _read_checkpoint_vocabulary(
    checkpoint: Checkpoint | None, module_names: list[str]
) -> Vocabulary | None:
    keys = [f"{name}.zs_weight" for name in module_names]
    if checkpoint is None or keys[0] not in checkpoint.weights:
        return None
    weights = [checkpoint.weights[key].float() for key in keys]
    classes = checkpoint.classes or get_published_classes(weights[0].shape[1] - 1)
    return Vocabulary.from_weights(classes, weights)


def _read_configured_embeddings(path: str, num_classes: int) -> Tensor | None:
    """Detic's own configs name a file that fits only its datasets, so a mismatch is no error."""
    if path in ("", TRAINABLE_EMBEDDINGS):
        return None
    embeddings = read_embeddings(Path(path)) if Path(path).is_file() else None
    if embeddings is not None and len(embeddings) == num_classes:
        return embeddings
    cause = "does not exist" if embeddings is None else f"does not have {num_classes} rows"
    logger.warning(f"ZEROSHOT_WEIGHT_PATH: {path} {cause}, so the class names are embedded.")
    return None


def _copy_module(module: ModuleT) -> ModuleT:
    """Return a shallow copy, in which tensors and submodules can be replaced independently."""
    result: Any = copy.copy(module)
    for name in ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"):
        vars(result)[name] = copy.copy(vars(module)[name])
    return result
