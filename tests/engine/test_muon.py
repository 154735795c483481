"""The Muon optimizer, against the singular value decomposition and PyTorch's optimizers."""

import pytest
import torch
from small_models import build_small_config, build_small_model

from centernet2.engine.muon import Muon, orthogonalize
from centernet2.engine.optimizer import build_optimizer


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_orthogonalize_keeps_singular_vectors_and_equalizes_singular_values(shape):
    torch.manual_seed(0)
    u, _, vh = torch.linalg.svd(torch.randn(2, *shape), full_matrices=False)
    result = orthogonalize(u * torch.logspace(0, -2, 16) @ vh)
    projected = u.mT @ result @ vh.mT
    values = projected.diagonal(dim1=1, dim2=2)
    assert values.min() > 0.6 and values.max() < 1.3
    torch.testing.assert_close(projected, values.diag_embed(), rtol=0, atol=1e-2)


def build_parameters():
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape)) for shape in ((8, 12), (8, 12), (5,))]


def build_muon(parameters):
    groups = [{"params": parameters[:2], "orthogonal": True}, {"params": parameters[2:]}]
    return Muon([group | {"lr": 0.1} for group in groups], weight_decay=0.05)


def test_steps_match_pytorch_and_a_skipped_step_changes_nothing():
    actual, expected = build_parameters(), build_parameters()
    muon = build_muon(actual)
    kwargs = {"lr": 0.1, "weight_decay": 0.05}
    reference_optimizers = [
        torch.optim.Muon(expected[:2], momentum=0.9, adjust_lr_fn="match_rms_adamw", **kwargs),
        torch.optim.AdamW(expected[2:], betas=(0.9, 0.99), **kwargs),
    ]
    for _ in range(3):
        for parameter in actual:
            parameter.grad = torch.full_like(parameter, torch.nan)
        muon.found_inf = torch.tensor(1.0)
        muon.step()
        for first, second in zip(actual, expected, strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        muon.found_inf = torch.tensor(0.0)
        for optimizer in (muon, *reference_optimizers):
            optimizer.step()
    # PyTorch's iteration is in bfloat16. Each step moves a weight by about 0.02.
    torch.testing.assert_close(actual, expected, rtol=0, atol=4e-3)


def test_only_new_hidden_layers_are_orthogonalized():
    cfg = build_small_config("CenterNet2", overrides={"SOLVER.OPTIMIZER": "Muon"})
    model = build_small_model(cfg)
    groups = build_optimizer(cfg, model).param_groups
    hidden = {p for group in groups if group["orthogonal"] for p in group["params"]}
    names = {name for name, parameter in model.named_parameters() if parameter in hidden}
    assert {"backbone.fpn_output3.weight", "roi_heads.box_head.0.fc1.weight"} <= names
    assert not any("bottom_up" in name or "pred" in name or "bias" in name for name in names)
    trainable = [p for p in model.parameters() if p.requires_grad]
    assert sum(len(group["params"]) for group in groups) == len(trainable)
