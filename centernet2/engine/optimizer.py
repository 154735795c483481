"""The optimizer and its parameter groups."""

import re

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from torch import Tensor, nn

from centernet2.checkpoint import get_bottom_up_name
from centernet2.engine.muon import Muon
from centernet2.errors import ConfigError

_OUTPUT_LAYER = re.compile(r"\.(cls_score|cls_logits|bbox_pred|predictor)\.")
_MIN_HIDDEN_WIDTH = 32


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Build `SOLVER.OPTIMIZER` over the trainable parameters of `model`.

    Returns:
        An optimizer with Detectron2's parameter groups, each split by learning rate factor.
    """
    solver_cfg = cfg.SOLVER
    lr_factors = _compute_lr_factors(solver_cfg, model)
    groups = []
    for group in get_default_optimizer_params(
        model,
        base_lr=solver_cfg.BASE_LR,
        weight_decay_norm=solver_cfg.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver_cfg.BIAS_LR_FACTOR,
        weight_decay_bias=solver_cfg.WEIGHT_DECAY_BIAS,
        overrides={name: {"weight_decay": 0.0} for name in solver_cfg.NO_WEIGHT_DECAY},
    ):
        # Checkpoints store optimizer state by index, so the order of the groups is fixed.
        for factor in dict.fromkeys([None, *lr_factors.values()]):
            if parameters := [p for p in group["params"] if lr_factors.get(p) == factor]:
                lr = group["lr"] * (1.0 if factor is None else factor)
                groups.append({**group, "params": parameters, "lr": lr})
    if solver_cfg.OPTIMIZER.lower() == "muon":
        hidden = _find_hidden_weights(model) - lr_factors.keys()
        groups = [
            {**group, "params": parameters, "orthogonal": is_hidden}
            for group in groups
            for is_hidden in (False, True)
            if (parameters := [p for p in group["params"] if (p in hidden) == is_hidden])
        ]
        return Muon(groups, solver_cfg.WEIGHT_DECAY)
    if solver_cfg.OPTIMIZER.lower() == "adamw":
        return torch.optim.AdamW(groups, weight_decay=solver_cfg.WEIGHT_DECAY, fused=True)
    if solver_cfg.OPTIMIZER.lower() == "sgd":
        return torch.optim.SGD(
            groups,
            weight_decay=solver_cfg.WEIGHT_DECAY,
            momentum=solver_cfg.MOMENTUM,
            nesterov=solver_cfg.NESTEROV,
            # On a CPU the fused step would only change the rounding.
            fused=all(parameter.is_cuda for parameter in model.parameters()) or None,
        )
    raise ConfigError(f"SOLVER.OPTIMIZER must be SGD, AdamW or Muon, not '{solver_cfg.OPTIMIZER}'.")


def _find_hidden_weights(model: nn.Module) -> set[Tensor]:
    """Return the weights of the dense layers, except those with one row per class or coordinate."""
    return {
        module.weight
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d | nn.ConvTranspose2d)
        and min(module.weight.shape[:2]) >= _MIN_HIDDEN_WIDTH
        and not _OUTPUT_LAYER.search(f".{name}.")
    }


def _compute_lr_factors(solver_cfg: CfgNode, model: nn.Module) -> dict[Tensor, float]:
    """Return the learning rate of each pretrained parameter, relative to `BASE_LR`.

    A backbone supports layer-wise decay by defining `get_pretrained_layers()`, which returns the
    parameters of each layer from the input to the output.
    """
    decay = solver_cfg.LAYER_LR_DECAY
    if not 0 < decay <= 1:
        raise ConfigError(f"SOLVER.LAYER_LR_DECAY must be in (0, 1], not {decay}.")
    for module in model.modules():
        if get_layers := getattr(module, "get_pretrained_layers", None):
            layers = get_layers()
            break
    else:
        if decay != 1:
            raise ConfigError(
                f"SOLVER.LAYER_LR_DECAY {decay} requires a ViT backbone; set it to 1."
            )
        layers = [model.get_submodule(get_bottom_up_name(model)).parameters()]
    return {
        parameter: solver_cfg.BACKBONE_LR_FACTOR * decay**depth
        for depth, layer in enumerate(reversed(layers))
        for parameter in layer
    }
