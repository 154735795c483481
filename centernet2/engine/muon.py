"""The Muon optimizer (Jordan et al., 2024), with AdamW for the parameters that it does not suit.

PyTorch's and timm's versions iterate on the whole matrix in bfloat16, which most CPUs emulate.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_STEPS = 5
# AdamW's typical update, so that one learning rate and weight decay serve both (Liu et al., 2025).
_UPDATE_RMS = 0.2


def orthogonalize(matrices: Tensor) -> Tensor:
    """Return `matrices` [B, M, N] with their singular values moved to about 1.

    The iteration runs on the smaller Gram matrix, so only two products have the longer side.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    gram = transform = matrices @ matrices.mT
    for step in range(_NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        transform = factor @ transform if step else factor
        if step + 1 < _NEWTON_SCHULZ_STEPS:
            gram = factor @ gram @ factor
    return transform @ matrices


class Muon(torch.optim.Optimizer):
    """Orthogonalizes the Nesterov momentum in groups with `orthogonal` set; AdamW in the others.

    Attributes:
        found_inf: as for PyTorch's fused optimizers, a device scalar that is 1 to skip the step.
    """

    found_inf: Tensor | None = None

    def __init__(self, groups: Iterable[dict[str, Any]], weight_decay: float) -> None:
        defaults = {"betas": (0.9, 0.99), "eps": 1e-8, "orthogonal": False, "fused": True}
        super().__init__(groups, defaults | {"weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                update = self._apply_muon if group["orthogonal"] else self._apply_adamw
                update(parameters, group)

    def _get_state(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        for p in parameters:
            if name not in self.state[p]:
                self.state[p][name] = p.new_zeros(()) if name == "step" else torch.zeros_like(p)
        return [self.state[p][name] for p in parameters]

    def _apply_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        adamw(
            parameters,
            [p.grad for p in parameters],
            self._get_state(parameters, "exp_avg"),
            self._get_state(parameters, "exp_avg_sq"),
            [],
            self._get_state(parameters, "step"),
            fused=True,
            found_inf=self.found_inf,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps")},
        )

    def _apply_muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        momentum, is_skipped = group["betas"][0], self.found_inf
        for shape, weights in by_shape.items():
            averages = self._get_state(weights, "exp_avg")
            previous, gradients = torch.stack(averages), torch.stack([p.grad for p in weights])
            if is_skipped is not None:
                gradients = previous.where(is_skipped.bool(), gradients)
            current = previous.lerp_(gradients, 1 - momentum)
            torch._foreach_copy_(averages, current.unbind())
            updates = orthogonalize(gradients.lerp_(current, momentum).flatten(2))
            scale = _UPDATE_RMS * math.sqrt(max(updates.shape[1:]))
            updates = updates.unflatten(2, shape[1:]).mul_(scale)
            updates.add_(torch.stack(weights), alpha=group["weight_decay"])
            if is_skipped is not None:
                updates.masked_fill_(is_skipped.bool(), 0)
            torch._foreach_add_(weights, updates.unbind(), alpha=-group["lr"])
