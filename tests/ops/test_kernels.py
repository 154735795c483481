"""Each optimized kernel against its reference implementation, including gradients."""

import pycocotools.mask as mask_codec
import pytest
import torch
from detectron2.layers import paste_masks_in_image
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes, pairwise_iou
from torch.nn import functional as F
from torchvision.ops import batched_nms, nms

from centernet2.modeling.optimized.replace import replace_with_optimized_modules
from centernet2.ops import onednn
from centernet2.ops.iou import compute_pairwise_iou
from centernet2.ops.kernels import winograd
from centernet2.ops.kernels.linear import linear
from centernet2.ops.masks import encode_rle, paste_windows
from centernet2.ops.nms import batched_nms_topk, filter_candidates


def assert_same_with_gradients(optimized, reference, *inputs):
    results = []
    for function in (optimized, reference):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(1)))
        results.append([output, *(leaf.grad for leaf in leaves)])
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item()
        )


def test_cpu_kernels_require_float32_cpu_tensors():
    x = torch.ones(1)
    assert onednn.can_use_cpu_kernels(x) == torch.backends.mkldnn.is_available()
    assert not onednn.can_use_cpu_kernels(x.double())
    assert not onednn.can_use_cpu_kernels(x.to("meta"))
    with onednn.plain_kernels():
        assert not onednn.can_use_cpu_kernels(x)


def test_conv_falls_back_without_onednn_operators(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(onednn, "_run_self_test", onednn._run_self_test.__wrapped__)
    conv, x = torch.nn.Conv2d(64, 64, 3, padding=1), torch.randn(1, 64, 32, 32)
    with torch.no_grad():
        expected = conv(x)
        torch.testing.assert_close(
            replace_with_optimized_modules(conv)(x), expected, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 5, 7), (1, 16, 16), (70, 14, 14), (2, 131, 150), (1, 5, 2500)]
)
def test_winograd_matches_conv2d(shape):
    torch.manual_seed(0)
    count, height, width = shape
    inputs = torch.randn(count, 8, height, width), torch.randn(5, 8, 3, 3), torch.randn(5)
    assert_same_with_gradients(winograd.conv2d, lambda *args: F.conv2d(*args, padding=1), *inputs)


@pytest.mark.parametrize("row_count", [1, 33])
def test_linear_matches_pytorch(row_count):
    torch.manual_seed(0)
    assert_same_with_gradients(
        linear, F.linear, torch.randn(row_count, 20), torch.randn(7, 20), torch.randn(7)
    )


@pytest.mark.parametrize("row_count", [1, 33, 130, 300])
def test_linear_without_gradients_matches_pytorch(row_count):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(20, row_count).T, torch.randn(150, 20), torch.randn(150)
    with torch.no_grad():
        torch.testing.assert_close(linear(x, weight, bias), F.linear(x, weight, bias))
        torch.testing.assert_close(linear(x, weight, None), F.linear(x, weight))


@pytest.mark.parametrize("pooler_type", ["ROIAlignV2", "ROIAlign"])
@pytest.mark.parametrize("sampling_ratio", [0, 1, 2])
def test_roi_align_matches_detectron2(pooler_type, sampling_ratio):
    torch.manual_seed(0)
    corners = torch.rand(150, 2) * 700 - 200
    random_boxes = torch.cat([corners, corners + torch.rand(150, 2) ** 2 * 900], dim=1)
    edge_cases = torch.tensor(
        [[5, 5, 5, 5], [0, 0, 416, 320], [-90, -90, -40, -40], [0, 100.3, 416, 101]]
    )
    boxes = [Boxes(random_boxes), Boxes(torch.zeros(0, 4)), Boxes(edge_cases)]
    features = [torch.randn(3, 6, 320 // stride, 416 // stride) for stride in (8, 16, 32)]
    reference, optimized = (
        ROIPooler(7, (1 / 8, 1 / 16, 1 / 32), sampling_ratio, pooler_type) for _ in range(2)
    )
    assert type(replace_with_optimized_modules(optimized)) is not ROIPooler
    assert_same_with_gradients(
        lambda *x: optimized(list(x), boxes), lambda *x: reference(list(x), boxes), *features
    )


@pytest.mark.parametrize(
    ("count", "max_detections"), [(0, 5), (50, 100), (5000, 100), (5000, 1500), (3000, -1)]
)
def test_early_stopping_nms_equals_full_nms(count, max_detections):
    torch.manual_seed(0)
    corners = torch.rand(count, 2) * 150
    boxes = torch.cat([corners, corners + 20 + torch.rand(count, 2) * 30], dim=1)
    scores, classes = torch.randperm(count).float(), torch.randint(3, (count,))
    full = batched_nms(boxes, scores, classes, 0.5)
    assert (
        batched_nms_topk(boxes, scores, classes, 0.5, max_detections).tolist()
        == full[: max_detections if max_detections >= 0 else None].tolist()
    )


def test_nms_keeps_all_ties_at_the_limit():
    boxes = torch.arange(2000.0)[:, None] * 10 + torch.tensor([0, 0, 5, 5])
    assert len(batched_nms_topk(boxes, torch.ones(2000), torch.zeros(2000).long(), 0.5, 10)) == 2000


@pytest.mark.parametrize("boxes_per_roi", [1, 1203])
def test_large_vocabulary_nms_matches_per_class_nms(boxes_per_roi):
    torch.manual_seed(0)
    corners = torch.rand(40, boxes_per_roi, 2) * 60 + 1200
    boxes = torch.cat([corners, corners + 30 + 30 * torch.rand_like(corners)], dim=2)
    scores, score_thresholds = torch.randperm(40 * 1203).view(40, 1203) / 48120, torch.rand(1203)
    expected = set()
    for label, column in enumerate(scores.T):
        keep = nms(boxes[:, label % boxes_per_roi], column, 0.5)
        expected |= {
            (score, label) for score in column[keep].tolist() if score > score_thresholds[label]
        }
    corners, candidate_scores, classes = filter_candidates(boxes, scores, score_thresholds)
    keep = batched_nms_topk(corners, candidate_scores, classes, 0.5, -1)
    candidate_scores, classes = candidate_scores[keep], classes[keep]
    assert (
        list(zip(candidate_scores.tolist(), classes.tolist(), strict=True))
        == sorted(expected)[::-1]
    )


def test_encoded_masks_match_detectron2():
    torch.manual_seed(0)
    size = (57, 83)
    corners = (torch.rand(60, 2, 2) * torch.tensor(size[::-1])).sort(1).values.flatten(1)
    edges = torch.tensor([[0, 0, 83, 57], [9, 0, 30, 57], [80, 50, 83, 57], [5.1, 5.1, 5.2, 5.2]])
    boxes = torch.cat([edges, edges, corners])
    masks = torch.cat([torch.full((4, 28, 28), 0.99), torch.rand(64, 28, 28)])
    expected = paste_masks_in_image(masks, Boxes(boxes), size).numpy()
    encoded = [encode_rle(*pasted, size) for pasted in paste_windows(masks, boxes, size)]
    for rle, expected_mask in zip(encoded, expected, strict=True):
        pixels = mask_codec.decode(rle)
        # A probability within rounding of one half can fall either way.
        assert (pixels != expected_mask).sum() <= 1
        assert rle["counts"] == mask_codec.encode(pixels)["counts"].decode()


@pytest.mark.parametrize("counts", [(0, 5), (5, 0), (100, 9000)])
def test_pairwise_iou_matches_detectron2(counts):
    torch.manual_seed(0)
    boxes1, boxes2 = (
        torch.randint(40, (count, 2, 2)).cumsum(1).flatten(1).float() for count in counts
    )
    assert torch.equal(
        compute_pairwise_iou(boxes1, boxes2), pairwise_iou(Boxes(boxes1), Boxes(boxes2))
    )
