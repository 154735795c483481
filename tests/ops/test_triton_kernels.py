"""The Triton kernels against the plain operators: on a GPU, or else in Triton's interpreter."""

import dataclasses
import math

import pytest
import torch
from torch.nn import functional as F
from torchvision.ops import roi_align

from centernet2.ops import heatmaps, nms_ops
from centernet2.ops.modes import use_static_shapes

pytest.importorskip("triton")

from centernet2.ops.kernels.triton_group_norm import group_norm
from centernet2.ops.kernels.triton_roi_align import pyramid_roi_align

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
# The interpreter takes milliseconds per program.
SCALE = 8 if HAS_GPU else 1


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def run_with_triton(module, function, *args):
    """`function(*args)` on `DEVICE`, with `module` taking its Triton path there."""
    args = [item.to(DEVICE) if isinstance(item, torch.Tensor) else item for item in args]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "can_use_triton", lambda x: True)
        return function(*args)


def make_candidates(count, num_classes, boxes_per_candidate=1):
    """Crowded boxes, some with negative coordinates, tied scores or padding."""
    corners = torch.rand(count, 1, 2) * 150 - 40 + torch.rand(count, boxes_per_candidate, 2) * 10
    boxes = torch.cat(
        [corners, corners + 20 + torch.rand(count, boxes_per_candidate, 2) * 40], dim=2
    )
    scores = (torch.rand(count) * 500).ceil() / 500
    scores[torch.rand(count) < 0.1] = -math.inf
    return boxes.squeeze(1), scores, torch.randint(num_classes, (count,))


def assert_same_selection(function, *args):
    with use_static_shapes():
        expected, actual = function(*args), run_with_triton(nms_ops, function, *args)
    is_selected = expected[1] > -math.inf
    torch.testing.assert_close(actual[1].cpu(), expected[1])
    assert torch.equal(actual[0].cpu()[is_selected], expected[0][is_selected])
    return int(is_selected.sum())


@pytest.mark.parametrize(
    ("count", "num_classes", "iou_threshold", "topk"),
    [
        (5, 1, 0.5, 9),
        (300, 1, 0.0, 50),
        (700, 3, 0.3, -1),
        (1300 * SCALE, 1, 0.7, 300 * SCALE),
        (1300 * SCALE, 40, 0.5, 200),
    ],
)
def test_nms_matches_the_cpu(count, num_classes, iou_threshold, topk):
    candidates = make_candidates(count, num_classes)
    assert assert_same_selection(nms_ops.apply_nms, *candidates, iou_threshold, topk) > 0


def test_nms_resolves_a_chain_and_handles_only_padding():
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(140)[:, None] * torch.tensor([2, 0, 2, 0])
    scores, classes = torch.linspace(1, 0.1, 140), torch.zeros(140, dtype=torch.int64)
    assert assert_same_selection(nms_ops.apply_nms, boxes, scores, classes, 0.5, -1) == 70
    padding = torch.full_like(scores, -math.inf)
    assert assert_same_selection(nms_ops.apply_nms, boxes, padding, classes, 0.5, 10) == 0


def test_batched_nms_is_independent_per_image():
    columns = [torch.stack(column) for column in zip(*map(make_candidates, [200] * 3, [2] * 3))]  # noqa: B905
    args = *columns, columns[1] > 0.2, 0.4, 30
    with use_static_shapes():
        expected = nms_ops.apply_nms_per_image(*args)
        actual = run_with_triton(nms_ops, nms_ops.apply_nms_per_image, *args)
    torch.testing.assert_close(actual, expected, check_device=False)


def test_joint_nms_matches_the_cpu():
    candidates = make_candidates(500 * SCALE, 2, boxes_per_candidate=2)
    assert assert_same_selection(nms_ops.apply_joint_nms, *candidates, [0.6, 0.4], 200) > 20


@pytest.mark.parametrize(("count", "threshold"), [(2500, 0.001), (60, 0.5)])
def test_soft_nms_matches_the_cpu(count, threshold):
    selected_count = assert_same_selection(
        nms_ops.apply_soft_nms, *make_candidates(count, 3), threshold, 40
    )
    assert selected_count == 40 if count > 100 else 0 < selected_count < 40


@pytest.mark.parametrize(("sampling_ratio", "aligned", "channels"), [(0, True, 5), (2, False, 300)])
def test_roi_align_matches_torchvision(sampling_ratio, aligned, channels):
    shapes, scales, bins = [(14, 20), (7, 10)], [1 / 4, 1 / 8], (2, 3)
    features = [
        torch.randn(2, channels, *shape, device=DEVICE, requires_grad=True) for shape in shapes
    ]
    count = 3 * SCALE**2
    corners = torch.rand(count, 2) * 70 - 10
    boxes = torch.cat([corners, corners + torch.rand(count, 2) * 40], dim=1)
    special = torch.tensor([[8.0, 8, 8, 8], [-300, -300, -200, -200], [60, 40, 110, 70]])
    boxes = torch.cat([boxes, special])
    rois = torch.column_stack([torch.randint(2, (len(boxes),)), boxes]).to(DEVICE)
    levels = torch.arange(len(rois), device=DEVICE) % 2
    per_level = [
        roi_align(level, rois, bins, scale, sampling_ratio, aligned)
        for level, scale in zip(features, scales, strict=True)
    ]
    expected = per_level[0].where(levels.view(-1, 1, 1, 1) == 0, per_level[1])
    actual = pyramid_roi_align(features, scales, rois, levels, bins, sampling_ratio, aligned)
    assert_same_values_and_gradients(actual, expected, features)


@pytest.mark.skipif(not HAS_GPU, reason="the interpreter converts infinity to integers differently")
def test_roi_align_accepts_non_finite_boxes():
    values = torch.tensor([math.nan, math.inf, -math.inf, 1e30, 5.0])
    rois = F.pad(torch.cartesian_prod(*[values] * 4), (1, 0)).cuda()
    features = torch.randn(1, 8, 6, 6, device="cuda", requires_grad=True)
    levels = torch.zeros(len(rois), dtype=torch.int64, device="cuda")
    pooled = pyramid_roi_align([features], [1.0], rois, levels, (2, 2), 0, True)
    pooled.sum().backward()
    assert pooled.isfinite().all() and features.grad.isfinite().all()


@pytest.mark.parametrize(
    ("shape", "num_groups", "relu", "mean"),
    [((2, 15, 17 * SCALE, 19), 3, True, 0.0), ((1, 96, 3, 2), 4, False, 100.0)],
)
def test_group_norm_matches_pytorch(shape, num_groups, relu, mean):
    x = (torch.randn(shape, device=DEVICE) + mean).requires_grad_()
    weight, bias = (torch.randn(shape[1], device=DEVICE, requires_grad=True) for _ in range(2))
    expected = F.group_norm(x.double(), num_groups, weight.double(), bias.double()).float()
    actual = group_norm(x, num_groups, weight, bias, 1e-5, relu)
    assert_same_values_and_gradients(
        actual, expected.relu() if relu else expected, [x, weight, bias]
    )


def test_group_norm_propagates_nan():
    x, weight = torch.randn(1, 4, 3, 3, device=DEVICE), torch.ones(4, device=DEVICE)
    x[0, 0, 1, 1] = math.nan
    is_nan = group_norm(x, 2, weight, weight, 1e-5, True).isnan()
    assert is_nan[:, :2].all() and not is_nan[:, 2:].any()


def assert_same_values_and_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    grad = torch.randn_like(expected)
    gradients = (torch.autograd.grad(output, inputs, grad) for output in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_gaussians_match_the_cpu():
    count, size = 12 * SCALE, torch.tensor([30, 20])
    centers = torch.rand(count, 2) * (size + 6) - 3
    gaussians = heatmaps.Gaussians(
        centers=centers,
        peaks=centers.long(),
        two_sigma_squared=torch.rand(count) * 20 + 0.1,
        radii=torch.randint(-1, 14, (count,)),
        map_starts=torch.randint(2, (count,)) * size.prod(),
        map_sizes=size.expand(count, 2),
        channels=torch.randint(3, (count,)),
    )
    moved = dataclasses.replace(
        gaussians, **{name: value.to(DEVICE) for name, value in vars(gaussians).items()}
    )
    actual = run_with_triton(heatmaps, moved.draw, 1200, 3, 1e-4)
    torch.testing.assert_close(actual.cpu(), gaussians.draw(1200, 3, 1e-4))
    assert actual.max() == 1
