"""Loads a checkpoint's tensors into a model. Mismatches that Detectron2 logs raise errors here."""

import re
from collections.abc import Iterable, Mapping

from detectron2.checkpoint.c2_model_loading import align_and_update_state_dicts
from torch import Tensor, nn

from centernet2.checkpoint.bottom_up import get_bottom_up_name
from centernet2.checkpoint.class_rows import get_default_classes, transfer_class_rows
from centernet2.checkpoint.format import Checkpoint
from centernet2.classes import Classes
from centernet2.errors import WeightsError, format_truncated_list
from centernet2.utils.logging import logger

# Tensors whose absence from a checkpoint or a model does not change the model's function.
_OPTIONAL_BUFFERS = re.compile(
    r"^pixel_(mean|std)$|num_batches_tracked$|cell_anchors|freq_weight$"
    r"|relative_position_index$|\.base\.fc\."
)
# For Detectron2's meta-architectures, which have no `spec`.
_DEFAULT_HEAD_PREFIXES = ("proposal_generator.", "roi_heads.")
_LOSS_STATE = re.compile(r"\.class_loss\.")
_MASK_HEAD = re.compile(r"^roi_heads\.mask_head\.")
_MASK_PREDICTOR = re.compile(r"^roi_heads\.mask_head\.predictor\.")
_PER_CLASS = re.compile(
    r"\.(cls_score|cls_logits|class_loss|mask_head\.(predictor|point_head|coarse_head\.prediction))\."
    r"(?!linear\.)|(freq_weight|class_prototypes)$"
)
_BOX_REGRESSOR = re.compile(r"box_predictor\.(\d+\.)?bbox_pred\.(weight|bias)$")
# Deformable convolutions' offsets, and the layers that DLA defines but never uses.
_NOT_PRETRAINED = re.compile(r"_offsets?\.|\.level[34]\.project\.|\.base\.fc\.")
# Caffe2's files have these folded into each norm's weight and bias.
_RUNNING_STATISTICS = re.compile(r"running_(mean|var)$")


def load_for_inference(model: nn.Module, checkpoint: Checkpoint) -> None:
    """Load every tensor of `model` from `checkpoint`, which may also have an unused mask head.

    Raises:
        WeightsError: a tensor is missing, unexpected, of another shape, or not finite.
    """
    model_state = model.state_dict()
    weights = _convert_names(checkpoint, model_state)
    unexpected = _exclude_matching(weights.keys() - model_state.keys(), _MASK_HEAD)
    _load_strictly(model, checkpoint, weights, required=model_state, unexpected=unexpected)


def load_for_training(model: nn.Module, checkpoint: Checkpoint, classes: Classes) -> None:
    """Initialize `model` from a pretrained backbone, or from a detector with any classes.

    Args:
        model: modified in place.
        checkpoint: if it is a detector, its output layers keep the rows of the shared classes.
        classes: those of `model`.

    Raises:
        WeightsError: as `load_for_inference`, for the tensors that `checkpoint` must supply.
    """
    model_state = model.state_dict()
    weights = _convert_names(checkpoint, model_state)
    head_prefixes = getattr(getattr(model, "spec", None), "head_prefixes", _DEFAULT_HEAD_PREFIXES)
    if any(name.startswith(head_prefixes) for name in weights):
        transferred, reinitialized = _adapt_class_layers(
            model, weights, checkpoint.classes, classes
        )
        weights = {
            name: tensor for name, tensor in weights.items() if name not in reinitialized
        } | transferred
        required = model_state.keys() - reinitialized
        unexpected = _exclude_matching(weights.keys() - model_state.keys(), _MASK_HEAD, _LOSS_STATE)
    else:
        prefix = f"{get_bottom_up_name(model)}."
        if not weights.keys() & model_state.keys():
            # A classification checkpoint, such as DLA's, has no backbone prefix.
            weights = {prefix + name: tensor for name, tensor in weights.items()}
        backbone_names = (name for name in model_state if name.startswith(prefix))
        required = set(_exclude_matching(backbone_names, _NOT_PRETRAINED))
        unexpected = []
    _load_strictly(model, checkpoint, weights, required, unexpected)


def _adapt_class_layers(
    model: nn.Module,
    weights: Mapping[str, Tensor],
    old_classes: Classes | None,
    new_classes: Classes,
) -> tuple[dict[str, Tensor], set[str]]:
    """Return the class-dependent tensors that keep some rows, and the names of the others."""
    model_state = model.state_dict()
    classes_changed = old_classes is not None and old_classes.names != new_classes.names
    # A class-agnostic regressor has 4 outputs, or in R-FCN 4 for each bin.
    per_class_boxes = any(
        _BOX_REGRESSOR.search(name) and tensor.dim() == 2 and len(tensor) > 4
        for name, tensor in model_state.items()
    )
    reinitialized = {
        name
        for name, tensor in model_state.items()
        if _needs_reinitialization(
            name, tensor, weights.get(name), classes_changed, per_class_boxes
        )
    }
    old_classes, transferred = old_classes or get_default_classes(), {}
    for name in reinitialized & weights.keys():
        merged = transfer_class_rows(
            model,
            name,
            model_state[name],
            weights[name].to(model_state[name]),
            old_classes,
            new_classes,
        )
        if merged is not None:
            transferred[name] = merged
    if transferred:
        shared = [name for name in new_classes.names if name in old_classes.names]
        logger.info(
            f"Transferred the output weights of these classes: {format_truncated_list(shared)}."
        )
    if reinitialized := reinitialized - transferred.keys():
        logger.info(f"Reinitialized these weights: {format_truncated_list(sorted(reinitialized))}.")
    return transferred, reinitialized


def _needs_reinitialization(
    name: str,
    model_tensor: Tensor,
    checkpoint_tensor: Tensor | None,
    classes_changed: bool,
    per_class_boxes: bool,
) -> bool:
    if checkpoint_tensor is None:
        return bool(_MASK_HEAD.search(name) or _LOSS_STATE.search(name))
    if _MASK_PREDICTOR.search(name) and len(model_tensor) == len(checkpoint_tensor) == 1:
        return False  # It is class-agnostic.
    if _PER_CLASS.search(name):
        return classes_changed or model_tensor.shape != checkpoint_tensor.shape
    if not _BOX_REGRESSOR.search(name):
        return False
    return model_tensor.shape != checkpoint_tensor.shape or (classes_changed and per_class_boxes)


def _convert_names(checkpoint: Checkpoint, model_state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if checkpoint.name_convention is None:
        return checkpoint.weights
    try:
        return align_and_update_state_dicts(
            model_state, checkpoint.weights, checkpoint.name_convention == "Caffe2"
        )
    except (AssertionError, ValueError) as error:
        raise WeightsError(f"{checkpoint.path} does not match this model: {error}") from error


def _exclude_matching(names: Iterable[str], *patterns: re.Pattern[str]) -> list[str]:
    return sorted(name for name in names if not any(pattern.search(name) for pattern in patterns))


def _load_strictly(
    model: nn.Module,
    checkpoint: Checkpoint,
    weights: Mapping[str, Tensor],
    required: Iterable[str],
    unexpected: Iterable[str],
) -> None:
    model_state = model.state_dict()
    shared = {name: tensor for name, tensor in weights.items() if name in model_state}
    optional = [_OPTIONAL_BUFFERS] + ([_RUNNING_STATISTICS] if checkpoint.name_convention else [])
    errors = {
        "missing keys:": _exclude_matching(set(required) - weights.keys(), *optional),
        "unexpected keys:": _exclude_matching(unexpected, _OPTIONAL_BUFFERS),
        "shapes differ in": [
            f"{name} (file: {list(tensor.shape)}, model: {list(model_state[name].shape)})"
            for name, tensor in shared.items()
            if tensor.shape != model_state[name].shape
        ],
        "values are not finite in": [
            name for name, value in shared.items() if not value.sum().isfinite()
        ],
    }
    if causes := [
        f"{description} {format_truncated_list(names, 3)}"
        for description, names in errors.items()
        if names
    ]:
        raise WeightsError(
            f"{checkpoint.path} does not match this model: {'; '.join(causes)}. "
            "Check that the config and its class count are the ones it was trained with."
        )
    # The model's state dict has version metadata, which prevents conversion from old formats.
    model_state.update(shared)
    model.load_state_dict(model_state)
