"""Finds the parameters that an output depends on, by traversing the autograd graph."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


def find_used_parameters(outputs: Iterable[Tensor]) -> set[Tensor]:
    """Return the trainable tensors that `outputs` were computed from."""
    pending = [output.grad_fn for output in outputs]
    visited: set[Any] = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending += [source for source, _ in node.next_functions]
    return {node.variable for node in visited if hasattr(node, "variable")}


def freeze_unused_parameters(backbone: nn.Module, feature_names: Iterable[str]) -> None:
    """Freeze the parameters that no output in `feature_names` depends on, as DDP requires."""
    was_training = backbone.training
    with torch.inference_mode(False), torch.enable_grad():
        features = backbone.eval()(torch.zeros(1, 3, 256, 256))
    backbone.train(was_training)
    used_parameters = find_used_parameters(features[name] for name in feature_names)
    for parameter in backbone.parameters():
        parameter.requires_grad_(parameter in used_parameters)
