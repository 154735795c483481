"""Static-shape inference, `torch.compile`, tensor resizing and weight folding, on the CPU."""

import numpy as np
import pytest
import torch
from PIL import Image
from small_models import MODELS, build_small_detector, compute_matched_fraction, make_image

from centernet2.errors import ConfigError
from centernet2.inference.backends.core import InferenceCore, build_instances, remove_padding
from centernet2.modeling.layers import build_conv_norm
from centernet2.modeling.layers.folding import FoldedWeights, get_folded_parameters
from centernet2.ops.modes import use_static_shapes
from centernet2.ops.onednn import plain_kernels
from centernet2.ops.resize import resize_like_pillow

NO_RESIZE = {"INPUT.MIN_SIZE_TEST": 0, "INPUT.FORMAT": "BGR"}


@pytest.mark.parametrize("name", MODELS)
def test_static_shapes_match_dynamic_detections(name):
    detector, image = build_small_detector(name, overrides=NO_RESIZE), make_image()
    core = InferenceCore(detector.model)
    scores = detector.detect(image).scores
    for threshold in (None, scores[len(scores) // 2 :][:2].mean().expand(3)):
        expected = detector.detect(image, threshold)
        with torch.no_grad(), use_static_shapes():
            outputs = core(torch.from_numpy(image), threshold)
        actual = build_instances(remove_padding(outputs), image.shape[:2])
        assert len(actual) == len(expected)
        assert compute_matched_fraction(expected, actual, box_atol=0.01, score_atol=1e-4) == 1
    assert len(actual) < len(scores)


@pytest.mark.parametrize("name", MODELS)
def test_inference_compiles_to_one_graph_for_all_sizes(name, monkeypatch):
    graphs, compile_ = [], torch.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(
        torch,
        "compile",
        lambda *args, **options: compile_(*args, **options | {"backend": record_graph}),
    )
    compiled, eager = (
        build_small_detector(name, overrides={"TEST.COMPILE": True}),
        build_small_detector(name),
    )
    for image in (make_image(96, 120), make_image(120, 96, seed=1)):
        assert (
            compute_matched_fraction(eager.detect(image), compiled.detect(image), 0.01, 1e-4) == 1
        )
    assert len(graphs) == 1


def test_cuda_graphs_on_cpu_raise_config_error():
    with pytest.raises(ConfigError, match="needs an NVIDIA GPU"):
        build_small_detector("RFCN", overrides={"TEST.CUDA_GRAPHS": True})


@pytest.mark.parametrize("shape", [(61, 83), (160, 217), (23, 19), (61, 300), (1, 1), (7, 83)])
def test_resize_is_bit_exact_with_pillow(shape):
    image = np.random.default_rng(0).choice(np.uint8([0, 1, 90, 254, 255]), (61, 83, 3))
    expected = Image.fromarray(image).resize(shape[::-1], Image.Resampling.BILINEAR)
    assert np.array_equal(resize_like_pillow(torch.from_numpy(image), *shape), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda conv: conv.weight.data.mul_(2),
        lambda conv: conv.weight[3, 5, 1, 1].add_(50),
        lambda conv: conv.norm.running_mean.add_(1),
        lambda conv: setattr(conv, "weight", torch.nn.Parameter(-conv.weight)),
    ],
)
def test_folded_weights_are_cached_until_parameters_change(change):
    conv, x = build_conv_norm(8, 8, 3, "FrozenBN", relu=False), torch.randn(1, 8, 5, 5)
    weights = FoldedWeights(conv)

    def run_with_folded_weights():
        has_changed = weights.invalidate_if_stale()
        with weights.activate():
            return has_changed, conv(x)

    with torch.no_grad(), plain_kernels():
        _, before = run_with_folded_weights()
        assert not run_with_folded_weights()[0]
        with weights.activate():
            assert get_folded_parameters(conv, conv.norm) is get_folded_parameters(conv, conv.norm)
        change(conv)
        has_changed, after = run_with_folded_weights()
        assert has_changed and torch.equal(after, conv(x)) and not torch.equal(after, before)
