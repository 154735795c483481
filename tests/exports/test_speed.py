"""The work that an export skips, and OpenVINO's faster convolutions, change no result."""

import numpy as np
import pytest
import torch
from small_models import build_small_detector, compute_matched_fraction, make_image

from centernet2.inference.backends.core import InferenceCore, build_instances, remove_padding
from centernet2.inference.backends.runtimes import OpenVinoRuntime
from centernet2.ops.modes import use_dynamic_rows, use_static_shapes
from centernet2.ops.nms_ops import apply_joint_nms, apply_nms, apply_soft_nms
from centernet2.ops.onednn import plain_kernels
from centernet2.ops.static_shapes import PADDING_SCORE, filter_entries_by_mask


def test_per_roi_layers_compute_only_the_rows_above_the_threshold():
    detector = build_small_detector("CenterNet2", overrides={"INPUT.MIN_SIZE_TEST": 0})
    image, heads = make_image(), detector.model.roi_heads
    for predictor in heads.box_predictor:  # Scores are then near their bound from the objectness.
        predictor.cls_score.bias.data[0] += 5
    threshold = float(detector.detect(image, 0.0).scores[3:5].mean())
    row_counts = []
    for layer in (heads.box_head[0].fc_relu1, heads.mask_head.deconv):
        layer.register_forward_hook(lambda _, inputs, output: row_counts.append(len(output)))
    expected = detector.detect(image, threshold)
    with torch.no_grad(), use_static_shapes(), use_dynamic_rows(), plain_kernels():
        outputs = InferenceCore(detector.model)(torch.tensor(image), torch.full((3,), threshold))
    actual = build_instances(remove_padding(outputs), image.shape[:2])
    assert compute_matched_fraction(expected, actual, box_atol=0.01, score_atol=1e-4) == 1
    assert row_counts[2:] == row_counts[:2] and len(actual) == row_counts[1] == 4
    assert row_counts[0] < detector.cfg.MODEL.CENTERNET.POST_NMS_TOPK_TEST


@pytest.mark.parametrize(
    "suppress",
    [
        lambda pairs, *columns: apply_nms(pairs[:, 0], *columns, 0.3, 20),
        lambda pairs, *columns: apply_soft_nms(pairs[:, 0], *columns, 0.01, 20),
        lambda pairs, *columns: apply_joint_nms(pairs, *columns, [0.5, 0.3], 20),
    ],
    ids=["NMS", "soft-NMS", "Joint NMS"],
)
def test_candidates_of_many_classes_are_reduced_without_changing_nms(suppress):
    torch.manual_seed(0)
    corners = torch.rand(50, 2, 2) * 30
    pairs = torch.cat([corners, corners + 40], dim=2)
    scores = (0.9 + 0.1 * torch.rand(50, 1203)) * torch.rand(1203)
    results, candidate_counts = [], []
    for max_detections in (-1, 20):
        with use_static_shapes():
            values, rows, classes = filter_entries_by_mask(scores > 0.5, scores, max_detections)
            keep, keep_scores = suppress(pairs[rows], values, classes)
        results.append((rows[keep], classes[keep], keep_scores))
        candidate_counts.append(int((values > PADDING_SCORE).sum()))
    torch.testing.assert_close(*results)
    assert 20 < candidate_counts[1] < candidate_counts[0] / 50


def test_openvino_winograd_convolution_matches_pytorch():
    openvino = OpenVinoRuntime.import_library()
    from openvino import opset13 as op

    from centernet2.inference.backends.openvino_winograd import rewrite_convolutions

    torch.manual_seed(0)
    weight, parameter = (
        torch.randn(200, 192, 3, 3) / 40,
        op.parameter([-1, 192, -1, -1], np.float32),
    )
    strides = [[1, 1], [2, 2]]
    outputs = [
        op.convolution(parameter, weight.numpy(), item, [1, 1], [1, 1], [1, 1]) for item in strides
    ]
    rewrite_convolutions(model := openvino.Model(outputs, [parameter]))
    assert [node.get_type_name() for node in model.get_ops()].count("Convolution") == 1
    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for batch_size, height, width in ((1, 1, 1), (1, 8, 4), (3, 7, 10)):
        x = torch.randn(batch_size, 192, height, width)
        for actual, stride in zip(compiled(x.numpy()).values(), strides, strict=True):
            expected = torch.nn.functional.conv2d(x, weight, None, stride, 1)
            np.testing.assert_allclose(actual, expected, atol=2e-4)
