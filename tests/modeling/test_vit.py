"""The ViT backbone and its optimizer groups, with tiny randomly initialized transformers."""

import pytest
import timm
import torch
from detectron2.modeling import build_backbone
from detectron2.utils.events import EventStorage
from module_comparison import assert_same_modules
from small_models import (
    MODELS,
    build_small_config,
    build_small_model,
    make_training_batch,
)
from tiny_vit import shrink_transformers
from torch.export import Dim
from torch.nn import functional as F

from centernet2 import model_zoo
from centernet2.engine.optimizer import build_optimizer
from centernet2.errors import ConfigError, WeightsError
from centernet2.modeling import build_detector
from centernet2.modeling.backbone import TimmBackbone, ViTBackbone, ViTEncoder, create_vit
from centernet2.modeling.backbone.vit import resize_position_embedding
from centernet2.modeling.parameter_usage import find_used_parameters
from centernet2.ops.onednn import plain_kernels

DINOV2 = "vit_small_patch14_dinov2"
TINY_VIT = {"MODEL.TIMM.NAME": DINOV2, "MODEL.VIT.OUT_CHANNELS": 32}


@pytest.fixture(autouse=True)
def downloads(monkeypatch):
    return shrink_transformers(monkeypatch)


def build_config(overrides=()):
    narrow = {"MODEL.FPN.OUT_CHANNELS": 32, "MODEL.ROI_BOX_HEAD.FC_DIM": 8, "MODEL.DEVICE": "cpu"}
    overrides = TINY_VIT | narrow | dict(overrides)
    opts = [item for pair in overrides.items() for item in pair]
    return model_zoo.get_config("CenterNet2_DINOv2_S", opts)


def get_vit_overrides(architecture):
    name = build_small_config(architecture).MODEL.BACKBONE.NAME.replace("timm", "vit")
    return TINY_VIT | {"MODEL.BACKBONE.NAME": name}


@pytest.mark.parametrize(
    "name",
    [
        DINOV2,
        "vit_small_patch14_reg4_dinov2",
        "vit_base_patch16_clip_224",
        "vit_base_patch16_siglip_224",
        "vit_small_patch16_dinov3",
        "eva02_tiny_patch14_224",
    ],
)
def test_tokens_equal_timm_intermediates_at_the_pretraining_size(name):
    reference = timm.create_model(name, dynamic_img_size=True).eval()
    if isinstance(reference.norm, torch.nn.Identity):
        reference.norm = torch.nn.LayerNorm(reference.embed_dim)
    overrides = {
        "MODEL.TIMM.NAME": name,
        "MODEL.VIT.TOKEN_STRIDE": reference.patch_embed.patch_size[0],
        "MODEL.VIT.OUT_BLOCKS": [1, -1],
        "MODEL.VIT.DETAIL_NAME": "",
        "MODEL.PIXEL_STD": [50.0, 60.0, 70.0],
    }
    cfg = build_config(overrides)
    backbone = build_backbone(cfg).bottom_up.eval()
    for parameter in reference.parameters():
        parameter.data.normal_(std=0.2)
    assert not backbone.encoder.vit.load_state_dict(reference.state_dict(), False).missing_keys
    actual = []
    backbone.encoder.register_forward_hook(lambda _module, _inputs, tokens: actual.append(tokens))

    def normalize(images, mean, std):
        return (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)

    rgb = torch.rand(1, 3, *reference.patch_embed.img_size)
    with torch.no_grad():
        backbone(normalize(255 * rgb.flip(1), cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD))
        images = normalize(rgb, reference.pretrained_cfg["mean"], reference.pretrained_cfg["std"])
        expected = reference.forward_intermediates(
            images, [1, 3], norm=True, intermediates_only=True
        )
    expected = torch.cat(expected, 1).permute(0, 2, 3, 1)
    torch.testing.assert_close(actual[0], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("height", "width"), [(3, 5), (20, 9), (7, 7)])
def test_position_embedding_is_a_crop_of_the_bicubic_resize(height, width):
    grid = torch.randn(7, 7, 4)
    square = F.interpolate(grid.permute(2, 0, 1)[None], max(height, width), mode="bicubic")
    expected = square[0, :, :height, :width].permute(1, 2, 0)
    torch.testing.assert_close(resize_position_embedding(grid, height, width), expected)


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"MODEL.VIT.TOKEN_STRIDE": 12, "MODEL.VIT.OUT_BLOCKS": [0, 2], "MODEL.VIT.NUM_CONVS": 0},
        {"MODEL.VIT.DETAIL_NAME": "resnet10t", "MODEL.VIT.DETAIL_PRETRAINED": False},
        {"MODEL.TIMM.OUT_FEATURES": ["res2", "res5"], "MODEL.VIT.FREEZE_BLOCKS": 2},
        {"MODEL.TIMM.NAME": "vit_small_patch16_dinov3", "MODEL.TIMM.OUTPUT_STRIDE": 16},
    ],
)
def test_outputs_have_declared_shapes_and_use_every_trainable_parameter(overrides):
    backbone = build_backbone(
        build_config(overrides | {"MODEL.BACKBONE.NAME": "build_vit_backbone"})
    )
    with torch.autocast("cpu", torch.bfloat16):
        outputs = backbone(torch.randn(2, 3, 64, 100))
    assert {name: tuple(output.shape[1:]) for name, output in outputs.items()} == {
        name: (shape.channels, 64 // shape.stride, -(-100 // shape.stride))
        for name, shape in backbone.output_shape().items()
    }
    trainable = {parameter for parameter in backbone.parameters() if parameter.requires_grad}
    assert find_used_parameters(outputs.values()) == trainable


def test_default_arguments_match_the_default_config():
    opts = ["MODEL.BACKBONE.NAME", "build_vit_backbone", "MODEL.TIMM.NAME", DINOV2]
    expected = build_backbone(model_zoo.get_config("CenterNet2_R50_1x", opts))
    detail = TimmBackbone("resnet18.tv_in1k", out_features=["res3"], prune=True)
    assert_same_modules(ViTBackbone(ViTEncoder(create_vit(DINOV2)), detail), expected)


@pytest.mark.parametrize("architecture", MODELS)
def test_every_meta_architecture_trains_and_predicts(architecture):
    model = build_small_model(
        build_small_config(architecture, overrides=get_vit_overrides(architecture))
    )
    with EventStorage():
        sum(model(make_training_batch()).values()).backward()
    gradient = next(p.grad for name, p in model.named_parameters() if name.endswith("pos_embed"))
    assert 0 < gradient.norm() < torch.inf
    with torch.no_grad():
        assert model.eval()(make_training_batch()[:1])[0]["instances"].image_size == (96, 120)


def test_onnx_export_is_valid_for_other_sizes():
    overrides = {"MODEL.VIT.OUT_BLOCKS": [0], "MODEL.VIT.DETAIL_NAME": "", "MODEL.VIT.NUM_CONVS": 0}
    backbone = build_backbone(build_config(overrides)).bottom_up.eval()
    dynamic_shapes = [{2: 32 * Dim("rows", min=2), 3: 32 * Dim("columns", min=2)}]
    with torch.no_grad(), plain_kernels():
        inputs = (torch.randn(1, 3, 96, 128),)
        program = torch.onnx.export(backbone, inputs, dynamic_shapes=dynamic_shapes, verbose=False)
        for images in (torch.randn(1, 3, 64, 224), torch.randn(1, 3, 160, 96)):
            expected = list(backbone(images).values())
            torch.testing.assert_close(list(program(images)), expected, atol=1e-4, rtol=1e-4)


def test_layer_decay_freezing_and_weight_decay():
    overrides = {
        "SOLVER.BASE_LR": 1.0,
        "SOLVER.BACKBONE_LR_FACTOR": 0.1,
        "SOLVER.LAYER_LR_DECAY": 0.5,
    }

    def get_hyperparameters(cfg):
        model = build_detector(cfg)
        names = {parameter: name for name, parameter in model.named_parameters()}
        return {
            names[parameter].removeprefix("backbone.bottom_up."): (
                group["lr"],
                group["weight_decay"],
            )
            for group in build_optimizer(cfg, model).param_groups
            for parameter in group["params"]
        }

    actual = get_hyperparameters(build_config(overrides))
    expected = {
        "encoder.vit.pos_embed": (0.1 / 16, 0),
        "encoder.vit.cls_token": (0.1 / 16, 0),
        "encoder.vit.blocks.0.attn.qkv.weight": (0.1 / 8, 0.05),
        "encoder.vit.blocks.3.ls1.gamma": (0.1, 0),
        "encoder.vit.norm.weight": (0.1, 0),
        "detail.trunk.layer2.0.conv1.weight": (0.1, 0.05),
        "levels.res3.projection.weight": (1, 0.05),
        "backbone.fpn_output3.weight": (1, 0.05),
    }
    assert {name: actual[name] for name in expected} == expected
    unfrozen = get_hyperparameters(build_config({"MODEL.VIT.FREEZE_BLOCKS": 3}))
    prefixes = ("encoder.vit.blocks.3.", "encoder.vit.norm.")
    assert {name for name in unfrozen if name.startswith("encoder.")} == {
        name for name in actual if name.startswith(prefixes)
    }


def test_weights_are_downloaded_only_without_a_checkpoint(downloads):
    build_backbone(build_config({"MODEL.WEIGHTS": "model.pth"}))
    assert downloads == []
    build_backbone(build_config())
    assert downloads == [DINOV2, "resnet18.tv_in1k"]


def test_failed_download_explains_how_to_supply_weights(monkeypatch):
    create_model = timm.create_model

    def create_model_offline(name, pretrained, **kwargs):
        if pretrained:
            raise OSError("offline")
        return create_model(name, **kwargs)

    monkeypatch.setattr(timm, "create_model", create_model_offline)
    with pytest.raises(WeightsError, match="HF_HUB_CACHE"):
        build_backbone(build_config())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"MODEL.TIMM.NAME": "resnet18"}, "resnet18"),
        ({"MODEL.TIMM.NAME": "deit_tiny_distilled_patch16_224"}, "not a plain vision transformer"),
        ({"MODEL.VIT.OUT_BLOCKS": [4]}, "OUT_BLOCKS"),
        ({"MODEL.VIT.TOKEN_STRIDE": 0}, "TOKEN_STRIDE"),
        ({"MODEL.VIT.DROP_PATH_RATE": 1.0}, "DROP_PATH_RATE"),
        ({"SOLVER.LAYER_LR_DECAY": 0.0}, "LAYER_LR_DECAY"),
        (
            {"MODEL.BACKBONE.NAME": "build_p67_timm_fpn_backbone", "MODEL.TIMM.NAME": "resnet10t"},
            "requires a ViT",
        ),
    ],
)
def test_invalid_config_raises_config_error(overrides, message):
    with pytest.raises(ConfigError, match=message):
        cfg = build_config(overrides)
        build_optimizer(cfg, build_detector(cfg))
