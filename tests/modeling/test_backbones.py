"""Backbone behavior that the parity tests do not cover."""

import pytest
import timm
import torch
from detectron2.modeling import build_backbone
from module_comparison import assert_same_modules
from torchvision.ops import deform_conv2d

from centernet2 import model_zoo
from centernet2.errors import ConfigError
from centernet2.modeling import backbone as backbones
from centernet2.modeling.backbone.bifpn import FCOS, build_graph
from centernet2.modeling.layers.deformable import DeformConv
from centernet2.modeling.parameter_usage import find_used_parameters
from centernet2.ops.kernels import deform_conv

DLA_FEATURES = ["MODEL.FPN.IN_FEATURES", ["dla3", "dla4", "dla5"]]
RES2NET_101 = ["MODEL.RESNETS.DEPTH", 101, "MODEL.RESNETS.WIDTH_PER_GROUP", 26]
MULTI_SCALE = ["MODEL.DLA.MS_OUTPUT", True, "MODEL.DLA.OUT_FEATURES", ["dla3", "dla4", "dla5"]]


def build_named_backbone(name, *opts):
    opts = ["MODEL.BACKBONE.NAME", f"build_{name}_backbone", "MODEL.DLA.PRETRAINED", False, *opts]
    small = ["MODEL.BIFPN.NUM_BIFPN", 2, "MODEL.BIFPN.OUT_CHANNELS", 32]
    return build_backbone(model_zoo.get_config("CenterNet2_R50_1x", small + opts))


@pytest.mark.parametrize(
    ("name", "opts"),
    [
        ("dla_fpn3", DLA_FEATURES),
        ("dla_fpn5", DLA_FEATURES),
        ("retinanet_dla_fpn", DLA_FEATURES + MULTI_SCALE),
        ("dla", ["MODEL.DLA.USE_DLA_UP", False, *MULTI_SCALE]),
        ("dla", ["MODEL.DLA.USE_DLA_UP", False]),
        ("dlaup", []),
        ("dlaup", ["MODEL.DLA.DLAUP_NODE", "dcn"]),
        ("resnet_bifpn", ["MODEL.BIFPN.SEPARABLE_CONV", True]),
        ("p37_dla_bifpn", [*DLA_FEATURES, "MODEL.BIFPN.NORM", ""]),
        ("fcos_resnet_bifpn", []),
        ("p35_fcos_resnet_bifpn", []),
        ("res2net", ["MODEL.RESNETS.WIDTH_PER_GROUP", 8]),
        ("p35_resnet_fpn", ["MODEL.RESNETS.DEFORM_ON_PER_STAGE", [False, False, False, True]]),
    ],
)
def test_outputs_have_declared_shapes_and_use_every_trainable_parameter(name, opts):
    backbone = build_named_backbone(name, *opts)
    outputs = backbone.eval()(torch.randn(1, 3, 128, 256))
    assert find_used_parameters(outputs.values()) == {
        parameter for parameter in backbone.parameters() if parameter.requires_grad
    }
    shapes = backbone.output_shape()
    assert {key: tuple(output.shape[1:]) for key, output in outputs.items()} == {
        key: (shape.channels, 128 // shape.stride, 256 // shape.stride)
        for key, shape in shapes.items()
    }


@pytest.mark.parametrize(
    ("name", "opts", "build"),
    [
        ("dla", [], lambda: backbones.DLAUp(backbones.DLA())),
        ("dlaup", [], lambda: backbones.DLAUpPyramid(backbones.DLA())),
        ("p37_dla_bifpn", DLA_FEATURES, lambda: backbones.BiFPN(backbones.DLA(), DLA_FEATURES[1])),
        (
            "p35_fcos_dla_bifpn",
            DLA_FEATURES,
            lambda: backbones.BiFPN(backbones.DLA(), DLA_FEATURES[1], variant=FCOS, num_levels=3),
        ),
        ("hourglass", [], backbones.Hourglass),
        ("res2net", RES2NET_101, backbones.build_res2net),
    ],
)
def test_default_arguments_match_the_default_config(name, opts, build):
    cfg = model_zoo.get_config(
        "CenterNet2_R50_1x", ["MODEL.BACKBONE.NAME", f"build_{name}_backbone", *opts]
    )
    with torch.device("meta"):
        assert_same_modules(build(), build_backbone(cfg))


def test_timm_default_arguments_match_the_default_config():
    opts = ["MODEL.TIMM.NAME", "resnet10t", "MODEL.WEIGHTS", "model.pth"]
    expected = build_named_backbone("timm", *opts)
    actual = backbones.TimmBackbone("resnet10t", pretrained=False)
    assert_same_modules(actual, expected)


def test_bifpn_graph_matches_efficientdet():
    five_level_sources = [(3, 4), (2, 5), (1, 6), (0, 7), (1, 7, 8), (2, 6, 9), (3, 5, 10), (4, 11)]
    assert [node.sources for node in build_graph(5)] == five_level_sources
    assert build_graph(3) == [(1, (1, 2)), (0, (0, 3)), (1, (1, 3, 4)), (2, (2, 5))]


def test_res2net_with_stride_in_3x3_matches_timm():
    torch.manual_seed(0)
    reference = timm.create_model("res2net50d", features_only=True).eval()
    res2net = backbones.build_res2net(depth=50, stride_in_1x1=False).eval()
    weights = {}
    for name, tensor in reference.state_dict().items():
        if name.endswith("bn3.weight"):
            tensor.fill_(0.3)
        if name.startswith("layer"):
            name = f"res{int(name[5]) + 1}{name[6:]}".replace(".bn1", ".conv1.norm")
            name = name.replace(".bn3", ".conv3.norm").replace("downsample.2", "shortcut.1.norm")
            weights[name.replace("downsample", "shortcut")] = tensor
        else:
            weights[f"stem.{name}"] = tensor
    x = torch.randn(1, 3, 64, 96)
    with torch.no_grad():
        for name, tensor in res2net.state_dict().items():
            tensor.copy_(weights[name])
        torch.testing.assert_close(res2net(x)["res5"], reference(x)[-1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("modulated", [True, False])
@pytest.mark.parametrize(
    "kwargs", [{"padding": 1}, {"stride": 2, "padding": 2, "dilation": 2, "groups": 4}]
)
def test_deformable_convolution_matches_torchvision(modulated, kwargs, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(deform_conv, "_CHUNK_SIZE", 1000)
    conv, x = DeformConv(8, 12, 3, **kwargs), torch.randn(2, 8, 7, 9, requires_grad=True)
    size = (4, 5) if "stride" in kwargs else (7, 9)
    offsets = (4 * torch.randn(2, 18, *size)).requires_grad_()
    mask = torch.rand(2, 9, *size, requires_grad=True) if modulated else None
    conv_params = conv.stride, conv.padding, conv.dilation
    expected = deform_conv2d(x, offsets, conv.weight, conv.bias, *conv_params, mask)
    actual, inputs = conv(x, offsets, mask), [x, offsets, conv.weight] + [mask] * modulated
    tolerances = {"atol": 1e-4, "rtol": 1e-4}
    gradients = (torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected))
    torch.testing.assert_close(*gradients, **tolerances)
    with torch.no_grad():
        torch.testing.assert_close(conv(x, offsets, mask), expected, **tolerances)
        extreme_offsets = offsets * torch.tensor([1e12, torch.nan]).view(2, 1, 1, 1)
        assert conv(x, extreme_offsets, mask).isnan().flatten(1).any(1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("name", "opts", "message"),
    [
        ("dla", ["MODEL.DLA.NUM_LAYERS", 60], "NUM_LAYERS 34"),
        ("dla", ["MODEL.DLA.OUT_FEATURES", ["dla3"]], "OUT_FEATURES must be in"),
        ("p37_dla_bifpn", [], "IN_FEATURES"),
        ("resnet_bifpn", ["MODEL.BIFPN.NUM_LEVELS", 3], "NUM_LEVELS 5"),
        ("res2net", ["MODEL.RESNETS.NUM_GROUPS", 32], "NUM_GROUPS"),
    ],
)
def test_invalid_config_raises_config_error(name, opts, message):
    with pytest.raises(ConfigError, match=message):
        build_named_backbone(name, *opts)
