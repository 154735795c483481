"""The targets, losses and decoding of the CenterNet dense head."""

import itertools
import math

import pytest
import torch

from centernet2.modeling.centernet.decode import Decoder
from centernet2.modeling.centernet.head import DenseOutputs, Grid
from centernet2.modeling.centernet.targets import BatchObjects, TargetAssigner
from centernet2.ops.focal_loss import clamp_logits, negative_focal_loss, positive_focal_loss

GRID = Grid([(12, 16), (6, 8), (3, 4)], (8, 16, 32))
RANGES = [(0, 20), (16, 40), (32, 1e7)]


def compute_reference_targets(objects, num_classes):
    locations = [
        (image, level, stride, row, column)
        for image in range(2)
        for level, ((height, width), stride) in enumerate(
            zip(GRID.shapes, GRID.strides, strict=True)
        )
        for row, column in itertools.product(range(height), range(width))
    ]
    heatmap, positives, regression = torch.zeros(len(locations), num_classes), [], {}
    annotations = list(
        zip(
            objects.boxes.tolist(),
            objects.classes.tolist(),
            objects.image_indices.tolist(),
            strict=True,
        )
    )
    for index, (image, level, stride, row, column) in enumerate(locations):
        x, y, min_distance = (column + 0.5) * stride, (row + 0.5) * stride, math.inf
        for (x1, y1, x2, y2), label, _ in (item for item in annotations if item[2] == image):
            cx, cy = (x1 + x2) / 2, (y1 + y2) / 2
            offset = max(abs(int(cx / stride) - column), abs(int(cy / stride) - row))
            distance = (
                0
                if offset == 0
                else ((x - cx) ** 2 + (y - cy) ** 2) / max(2 / 81 * (x2 - x1) * (y2 - y1), 16)
            )
            if math.exp(-distance) >= 1e-4:
                heatmap[index, label] = max(heatmap[index, label], math.exp(-distance))
            if RANGES[level][0] <= math.hypot(x2 - x1, y2 - y1) / 2 <= RANGES[level][1]:
                positives += [index] * (offset == 0)
                if offset <= 1 and x1 < x < x2 and y1 < y < y2 and distance < min_distance:
                    min_distance = distance
                    regression[index] = [side / stride for side in (x - x1, y - y1, x2 - x, y2 - y)]
    return heatmap, positives, regression


@pytest.mark.parametrize("count", [0, 1, 12, 60])
def test_targets_match_brute_force(count):
    torch.manual_seed(count)
    corners = torch.rand(count, 2, 2) * torch.tensor([128, 96])
    boxes = torch.cat([corners.amin(1), corners.amax(1)], dim=1)
    objects = BatchObjects(
        boxes, torch.randint(3, (count,)), torch.randint(2, (count,)), torch.tensor([[128, 96]] * 2)
    )
    assigner = TargetAssigner(
        size_ranges=RANGES, min_overlap=0.8, min_radius=4, clamp_centers=False
    )
    targets = assigner(objects, GRID, 3)
    heatmap, positives, regression = compute_reference_targets(objects, 3)
    torch.testing.assert_close(targets.heatmap, heatmap)
    assert sorted(targets.centers[targets.is_positive].tolist()) == positives
    locations = targets.neighbors[targets.has_box_target].tolist()
    assert sorted(locations) == sorted(regression)
    for location, distances in zip(
        locations, targets.distances[targets.has_box_target].tolist(), strict=True
    ):
        assert distances == pytest.approx(regression[location], abs=1e-4)


def test_clamped_logit_has_clamped_loss_and_nonzero_gradient():
    logit = torch.tensor(-30.0, requires_grad=True)
    loss = positive_focal_loss(clamp_logits(logit, 1e-4), gamma=2)
    loss.backward()
    assert loss.item() == pytest.approx(-((1 - 1e-4) ** 2) * math.log(1e-4))
    assert logit.grad < -0.99


@pytest.mark.parametrize(
    ("peaks_only", "iou", "count"), [(False, 0, 3), (True, 0, 2), (False, 0.5, 2)]
)
def test_decoder_suppresses_adjacent_location_only(peaks_only, iou, count):
    logits = torch.full((1, sum(GRID.level_sizes), 2), -9.0)
    logits[0, [0, 1, 100], 1] = torch.tensor([2.0, 1.0, 0.0])
    outputs = DenseOutputs(
        logits, torch.zeros(1, logits.shape[1], 1), torch.full((1, logits.shape[1], 4), 2.0), GRID
    )
    decoder = Decoder(
        score_thresh=0.3, peaks_only=peaks_only, pre_nms_topk=9, nms_thresh=iou, post_nms_topk=9
    )
    ((boxes, scores, classes),) = decoder(outputs)
    assert classes.tolist() == [1] * count
    assert boxes[0].tolist() == [-12, -12, 20, 20]
    assert scores[-1] == pytest.approx(0.5)


@pytest.mark.parametrize(("gamma", "beta", "ignore_above"), [(2, 4, 0), (1.5, 3, 0.85)])
def test_chunked_negative_loss_matches_formula(gamma, beta, ignore_above):
    torch.manual_seed(0)
    logits = (6 * torch.randn(700, 1203)).requires_grad_()
    heatmap, ignored = torch.rand(700, 1203), torch.rand(700, 1) < 0.2
    p = clamp_logits(logits.double(), 1e-4).sigmoid()
    terms = -((1 - heatmap) ** beta) * p**gamma * (1 - p).log() * ~ignored
    expected = (terms * (p < (ignore_above or 1))).sum().float()
    actual = negative_focal_loss(
        logits, heatmap, ignored, gamma=gamma, beta=beta, epsilon=1e-4, ignore_above=ignore_above
    )
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(3 * loss, logits) for loss in (actual, expected))
    )
