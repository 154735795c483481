"""Builds a model from a config, and reports conflicting config keys."""

import torch
from detectron2.config import CfgNode
from detectron2.layers import NaiveSyncBatchNorm
from detectron2.modeling import build_model
from torch import nn

from centernet2.config import (
    get_class_loss_name,
    get_overridden_loss_flags,
    validate_no_box_predictor_keys,
)
from centernet2.errors import ConfigError, reraise_as_config_error
from centernet2.modeling.centernet import CenterNet
from centernet2.modeling.double_anchor import DoubleAnchorRPN, PairROIHeads
from centernet2.modeling.ignore_regions import register_ignore_region_hooks
from centernet2.modeling.prepare import prepare_module
from centernet2.modeling.spec import has_head_boxes
from centernet2.modeling.two_stage.box_predictor import BoxPredictor
from centernet2.modeling.two_stage.image_labels import register_image_label_hooks
from centernet2.modeling.two_stage.partial_masks import register_partial_mask_hook
from centernet2.utils.logging import logger


def build_detector(cfg: CfgNode) -> nn.Module:
    """Call Detectron2's `build_model`, validate the result, and apply `prepare_module` to it.

    Returns:
        The model on `cfg.MODEL.DEVICE`, in training mode and without `cfg.MODEL.WEIGHTS` loaded.

    Raises:
        ConfigError: the device is unavailable, or `cfg` has an unknown name or conflicting keys.
    """
    try:
        torch.empty(0, device=cfg.MODEL.DEVICE)
    except (AssertionError, RuntimeError, ImportError) as error:
        raise ConfigError(f"Cannot use the device '{cfg.MODEL.DEVICE}': {error}") from error
    with reraise_as_config_error("model"):
        model = build_model(cfg)

    if hasattr(model, "roi_heads"):
        generator = model.proposal_generator
        if isinstance(generator, CenterNet) and not generator.outputs_proposals:
            raise ConfigError("RoI heads require MODEL.CENTERNET.ONLY_PROPOSAL or AS_PROPOSAL.")
        pair_classes = (DoubleAnchorRPN, PairROIHeads)
        if any(
            isinstance(module, pair_classes) for module in model.children()
        ) and not has_head_boxes(cfg):
            raise ConfigError(
                "DoubleAnchorRPN and PairROIHeads require MODEL.META_ARCHITECTURE DoubleAnchorRCNN."
            )
    elif cfg.MODEL.MASK_ON:
        raise ConfigError("MODEL.MASK_ON requires a two-stage model.")
    if not any(isinstance(module, BoxPredictor) for module in model.modules()):
        validate_no_box_predictor_keys(cfg)
    if flags := get_overridden_loss_flags(cfg):
        logger.warning(
            f"The class loss is {get_class_loss_name(cfg)}, which overrides {', '.join(flags)}."
        )
    if torch.device(cfg.MODEL.DEVICE).type == "cpu":
        _use_naive_sync_batch_norm(model)
    else:
        _convert_to_channels_last(model)
    register_ignore_region_hooks(model)
    register_image_label_hooks(model)
    register_partial_mask_hook(model)
    return prepare_module(model)


def _convert_to_channels_last(model: nn.Module) -> None:
    """Avoid a layout conversion of each convolution's weight and gradient in every iteration."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)


def _use_naive_sync_batch_norm(model: nn.Module) -> None:
    """PyTorch's `SyncBatchNorm` requires GPUs. Detectron2's has the same state dict."""
    for module in model.modules():
        if type(module) is nn.SyncBatchNorm:
            module.__class__ = NaiveSyncBatchNorm
            vars(module)["_stats_mode"] = ""
