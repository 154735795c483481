"""Each ONNX translation against its PyTorch operator, in both runtimes."""

import pytest
import torch

from centernet2.exports.operators import OPSET, TRANSLATIONS
from centernet2.inference.backends.runtimes import RUNTIME_BY_FORMAT
from centernet2.ops.keypoint_pooling import compute_cumulative_max
from centernet2.ops.modes import use_static_shapes
from centernet2.ops.nms_ops import apply_joint_nms, apply_nms, apply_soft_nms
from centernet2.ops.onednn import plain_kernels
from centernet2.ops.static_shapes import PADDING_SCORE

NUM_BOXES = 1500


class TranslatedOperators(torch.nn.Module):
    def forward(self, box_pairs, scores, classes, thresholds, features):
        boxes = box_pairs[:, 0]
        return (
            *apply_nms(boxes, scores, classes, 0.5, 300),
            *apply_nms(boxes, scores, classes, 0, 300),
            *apply_soft_nms(boxes, scores, classes, thresholds, 100),
            *apply_joint_nms(box_pairs, scores, classes, [0.5, 0.3], -1),
            compute_cumulative_max(features, 2, reverse=True),
            compute_cumulative_max(features, 3, reverse=False),
        )


def make_random_inputs(num_valid, num_classes, seed=0):
    """Dense boxes, some with negative coordinates. Padding boxes are NaN."""
    torch.manual_seed(seed)
    corners = torch.rand(NUM_BOXES, 2, 2) * 150 - 60
    box_pairs = torch.cat([corners, corners + 20 + 50 * torch.rand(NUM_BOXES, 2, 2)], dim=2)
    scores, padding = torch.randperm(NUM_BOXES) / NUM_BOXES, torch.randperm(NUM_BOXES)[num_valid:]
    scores[padding], box_pairs[padding] = PADDING_SCORE, torch.nan
    classes = torch.randint(num_classes, (NUM_BOXES,)) * (1203 // num_classes)
    return box_pairs, scores, classes, torch.tensor([0.2, 0.3]), torch.randn(1, 2, 9, 33)


@pytest.fixture(scope="module")
def run_graph(tmp_path_factory):
    names = ["box_pairs", "scores", "classes", "thresholds", "features"]
    with use_static_shapes(), plain_kernels():
        graph = torch.onnx.export(
            torch.export.export(
                TranslatedOperators().eval(), make_random_inputs(5, 1), strict=False
            ),
            input_names=names,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
        ).model_proto
    loaded = {}
    for format, runtime_class in RUNTIME_BY_FORMAT.items():
        runtime_class.save(
            graph, "", path := tmp_path_factory.mktemp(format) / f"a{runtime_class.suffixes[0]}"
        )
        loaded[format] = runtime_class(path, "cpu")
    return lambda format, inputs: loaded[format](
        {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True)}
    )


@pytest.mark.parametrize("format", RUNTIME_BY_FORMAT)
@pytest.mark.parametrize(
    ("num_valid", "num_classes"), [(0, 1), (1, 1), (400, 3), (1500, 1), (1400, 40)]
)
def test_translations_match_pytorch(run_graph, format, num_valid, num_classes):
    inputs = make_random_inputs(num_valid, num_classes)
    with use_static_shapes():
        expected = TranslatedOperators()(*inputs)
    actual = [torch.from_numpy(values) for values in run_graph(format, inputs).values()]
    for start in range(0, 8, 2):
        is_valid = expected[start + 1] > PADDING_SCORE
        assert is_valid.any() == (num_valid > 0) or start == 4
        assert torch.equal(actual[start + 1] > -1e30, is_valid)
        for index in (start, start + 1):
            torch.testing.assert_close(actual[index][is_valid], expected[index][is_valid])
    torch.testing.assert_close(actual[8:], list(expected[8:]))
