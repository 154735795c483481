"""The CPU weight caches detect writes through `.data`, which the version counter misses."""

import copy

import pytest
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d

from centernet2.modeling.layers import build_conv_norm
from centernet2.modeling.layers.folding import FoldedWeights
from centernet2.modeling.optimized.replace import replace_with_optimized_modules
from centernet2.ops import onednn

WRITES = {
    "prune_channel": lambda weight: weight[3].zero_(),
    "prune_element": lambda weight: weight.view(-1)[77].zero_(),
    "negate_pair": lambda weight: weight.view(-1)[77:80:2].neg_(),
    "permute_inputs": lambda weight: weight[3].copy_(weight[3].flip(0)),
    "swap_outputs": lambda weight: weight[3:5].copy_(weight[3:5].flip(0)),
}
LAYERS = {
    "linear": (lambda: torch.nn.Linear(64, 64), (5, 64)),
    "direct": (lambda: Conv2d(64, 64, 1, norm=FrozenBatchNorm2d(64)), (1, 64, 8, 8)),
    "winograd": (lambda: Conv2d(64, 64, 3, padding=1), (1, 64, 16, 16)),
}


def assert_output_tracks_write(layer_name, write):
    torch.manual_seed(0)
    build_layer, input_shape = LAYERS[layer_name]
    reference, x = build_layer(), torch.randn(input_shape)
    optimized = replace_with_optimized_modules(copy.deepcopy(reference))
    with torch.no_grad():
        previous = optimized(x)
        write(reference), write(optimized)
        expected = reference(x)
        assert (expected - previous).abs().max() > 1e-3
        torch.testing.assert_close(optimized(x), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("layer_name", LAYERS)
@pytest.mark.parametrize("write_name", WRITES)
def test_packed_weights_track_partial_writes(layer_name, write_name):
    assert_output_tracks_write(layer_name, lambda layer: WRITES[write_name](layer.weight.data))


@pytest.mark.parametrize("name", ["bias", "norm.weight", "norm.running_mean"])
def test_packed_weights_track_bias_and_norm_writes(name):
    assert_output_tracks_write("direct", lambda layer: layer.state_dict()[name].data[3].add_(1))


@pytest.mark.parametrize("layer_name", LAYERS)
def test_unchanged_weights_are_not_repacked(layer_name, monkeypatch):
    build_layer, input_shape = LAYERS[layer_name]
    layer, x = replace_with_optimized_modules(build_layer()), torch.randn(input_shape)
    with torch.no_grad():
        expected = layer(x)
        monkeypatch.setattr(onednn, "_pack_weight", lambda *_: pytest.fail("repacked"))
        assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("write_name", WRITES)
def test_folded_weights_detect_partial_writes_under_autocast(write_name):
    torch.manual_seed(0)
    conv = build_conv_norm(64, 64, 3, "FrozenBN")
    cache = FoldedWeights(conv)
    cache.invalidate_if_stale()
    with torch.autocast("cpu"):
        assert not cache.invalidate_if_stale()
        WRITES[write_name](conv.weight.data)
        assert cache.invalidate_if_stale()
