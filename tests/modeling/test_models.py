"""Gradients of every zoo config, equivalence of the optimized modules, and config errors."""

import copy
import re

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, build_backbone, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage

from centernet2 import model_zoo
from centernet2.errors import ConfigError
from centernet2.modeling import build_detector
from centernet2.modeling.backbone import hourglass
from centernet2.modeling.backbone.timm_features import build_timm_backbone
from centernet2.modeling.optimized.replace import replace_with_optimized_modules
from centernet2.modeling.two_stage.box_predictor import BoxPredictor

OFFLINE = ["MODEL.DEVICE", "cpu", "MODEL.TIMM.PRETRAINED", False, "MODEL.DLA.PRETRAINED", False]
# Each config keeps every layer, at a fraction of its width.
NARROW = [
    *("MODEL.RESNETS.RES2_OUT_CHANNELS", 32, "MODEL.RESNETS.WIDTH_PER_GROUP", 4),
    *("MODEL.FPN.OUT_CHANNELS", 64, "MODEL.BIFPN.OUT_CHANNELS", 64, "MODEL.RFCN.CONV_DIM", 16),
    *("MODEL.ROI_BOX_HEAD.FC_DIM", 16, "MODEL.POINT_HEAD.FC_DIM", 16),
    *("MODEL.ROI_MASK_HEAD.CONV_DIM", 16, "MODEL.ROI_MASK_HEAD.FC_DIM", 16),
    *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 16, "TEST.DETECTIONS_PER_IMAGE", 5),
    *("MODEL.RPN.POST_NMS_TOPK_TRAIN", 30, "MODEL.RPN.POST_NMS_TOPK_TEST", 30),
]
DENSE = "MODEL.CENTERNET."
# These differ from a tested config only in their schedule, input, data or size. The variants of
# Hourglass-52 have separate tests.
DUPLICATE_ARCHITECTURE = re.compile(
    r"LVIS_[278]_|CenterNet2_R50_CrowdHuman|RFCN_R(101|152)_COCO|_multiscale|HG52"
    r"|_24x|DLA-BiFPN.*_ST|_1560_ST|CenterNet2_[NM]$|BoxSup|Detic"
)
VARIANTS = [
    (name, []) for name in model_zoo.get_config_names() if not DUPLICATE_ARCHITECTURE.search(name)
] + [
    (
        "CenterNet-FPN_R50_1x",
        [
            "MODEL.RESNETS.DEFORM_MODULATED",
            True,
            "MODEL.RESNETS.DEFORM_ON_PER_STAGE",
            [False, False, False, True],
        ],
    ),
    ("CenterNet2_demo", [DENSE + "USE_DEFORMABLE", True, DENSE + "NUM_SHARE_CONVS", 1]),
    (
        "CenterNet2_demo",
        [DENSE + "ONLY_PROPOSAL", False, DENSE + "AS_PROPOSAL", True, DENSE + "MORE_POS", True],
    ),
    (
        "CenterNet2_demo",
        ["MODEL.ROI_BOX_HEAD.CLASS_LOSS", "sigmoid", "MODEL.ROI_HEADS.NAME", "CustomROIHeads"],
    ),
]


def build_model_input(num_objects, num_classes=2):
    boxes = torch.tensor([[10.0, 12, 60, 50], [40, 20, 120, 90]])[:num_objects]
    gt_instances = Instances(
        (96, 128),
        gt_boxes=Boxes(boxes),
        gt_classes=torch.arange(num_objects) % num_classes,
        gt_head_boxes=Boxes(torch.cat([boxes[:, :2], boxes[:, :2] + 15], 1)),
        gt_has_head=torch.ones(num_objects, dtype=torch.bool),
        gt_masks=BitMasks(torch.ones(num_objects, 96, 128)),
    )
    return {"image": torch.rand(3, 96, 128) * 255, "instances": gt_instances}


@pytest.mark.parametrize(("name", "opts"), VARIANTS)
def test_every_parameter_gets_gradient_with_and_without_objects(name, opts, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(hourglass, "_WIDTHS", [width // 16 for width in hourglass._WIDTHS])
    # Frozen statistics would let random weights overflow.
    opts = [*OFFLINE, *NARROW, "MODEL.RESNETS.NORM", "BN", *opts]
    model = build_detector(model_zoo.get_config(name, opts))
    for module in model.modules():
        if isinstance(module, BoxPredictor):
            module.frequencies.records = [{"annotations": [{"category_id": 2}]}]
    for counts in ((2, 0), (0, 0)):
        model.zero_grad()
        with EventStorage():
            batch = [build_model_input(count, 1 if "Crowd" in name else 2) for count in counts]
            sum(model(batch).values()).backward()
        trainable = [
            (key, weight) for key, weight in model.named_parameters() if weight.requires_grad
        ]
        assert [
            key
            for key, weight in trainable
            if weight.grad is None or not weight.grad.isfinite().all()
        ] == []
    with torch.no_grad():
        assert model.eval()([build_model_input(0)])[0]["instances"].image_size == (96, 128)


def build_builtin_resnet(depth):
    opts = [
        "MODEL.BACKBONE.NAME",
        "build_resnet_backbone",
        "MODEL.RESNETS.DEPTH",
        depth,
        "MODEL.RESNETS.OUT_FEATURES",
        ["res2", "res3"],
        "MODEL.RESNETS.RES2_OUT_CHANNELS",
        64 if depth < 50 else 256,
    ]
    torch.manual_seed(0)
    backbone = build_backbone(model_zoo.get_config("CenterNet2_R50_1x", opts))
    for buffer in backbone.buffers():
        buffer.uniform_(0.5, 1)
    return backbone


def assert_near(actual, expected):
    assert (actual - expected).norm() <= 2e-3 * expected.norm()


@pytest.mark.parametrize("depth", [18, 50])
def test_optimized_resnet_matches_builtin_outputs_and_gradients(depth):
    builtin = build_builtin_resnet(depth)
    optimized, x = (
        replace_with_optimized_modules(copy.deepcopy(builtin)),
        torch.randn(2, 3, 192, 256),
    )
    for backbone in (builtin, optimized):
        backbone(x)["res3"].square().mean().backward()
    for actual, expected in zip(
        optimized.res3.parameters(), builtin.res3.parameters(), strict=True
    ):
        assert_near(actual.grad, expected.grad)

    hook_outputs = []
    for backbone in (builtin, optimized):
        backbone.res3[0].register_forward_hook(lambda *call: hook_outputs.append(call[2]))
    with torch.no_grad():
        for expected, actual in zip(builtin(x).values(), optimized(x).values(), strict=True):
            assert_near(actual, expected)
    assert_near(hook_outputs[1], hook_outputs[0])


@pytest.mark.parametrize("size", [(64, 96), (67, 93)])
def test_optimized_resnet_subsamples_unused_locations(size):
    builtin, x = build_builtin_resnet(50), torch.randn(1, 3, *size, requires_grad=True)
    builtin._out_features = ["res3"]
    optimized, shapes = replace_with_optimized_modules(copy.deepcopy(builtin)), []
    optimized.res2.forward = lambda *args, run=optimized.res2.forward: (
        shapes.append(run(*args)) or shapes[0]
    )
    expected, actual = (backbone(x)["res3"] for backbone in (builtin, optimized))
    assert shapes[0].shape[2:] == expected.shape[2:]
    assert_near(actual, expected)
    assert_near(
        *(torch.autograd.grad(output.square().mean(), x)[0] for output in (actual, expected))
    )


@pytest.mark.parametrize(("norm", "p6_source"), [("", "p5"), ("GN", "res5")])
def test_optimized_fpn_and_box_head_match_builtin_outputs(norm, p6_source):
    bottom_up = build_resnet_backbone(
        model_zoo.get_config("CenterNet2_R50_1x", ["MODEL.RESNETS.RES2_OUT_CHANNELS", 16]),
        ShapeSpec(channels=3),
    )
    top_block = LastLevelP6P7(32 if p6_source == "p5" else 128, 32, p6_source)
    pyramid = FPN(bottom_up, ["res3", "res4", "res5"], 32, norm, top_block)
    head = FastRCNNConvFCHead(ShapeSpec(32, 7, 7), conv_dims=[16] * bool(norm), fc_dims=[8, 8])
    image, rois = torch.randn(1, 3, 64, 96), torch.randn(5, 32, 7, 7)
    with torch.no_grad():
        expected, actual = (
            pyramid(image),
            replace_with_optimized_modules(copy.deepcopy(pyramid))(image),
        )
        assert list(actual) == list(expected)
        for name in expected:
            assert_near(actual[name], expected[name])
        assert_near(replace_with_optimized_modules(copy.deepcopy(head))(rois), head(rois))


@pytest.mark.parametrize(
    "modify_weights",
    [
        lambda conv: conv.weight.data.mul_(2),
        lambda conv: conv.weight[3, 5, 1, 1].add_(50),
        lambda conv: conv.norm.running_mean.add_(1),
    ],
)
def test_weight_cache_is_invalidated_by_weight_change(modify_weights):
    builtin = build_builtin_resnet(18).res2[0].conv1
    optimized, x = (
        replace_with_optimized_modules(copy.deepcopy(builtin)),
        torch.randn(1, 64, 32, 32),
    )
    with torch.no_grad():
        optimized(x)
        modify_weights(builtin), modify_weights(optimized)
        assert_near(optimized(x), builtin(x))


@pytest.mark.parametrize(
    "name",
    [
        "resnet18",
        "mobilenetv3_small_050",
        "convnext_atto",
        "swin_tiny_patch4_window7_224",
        "vit_tiny_patch16_224",
    ],
)
def test_timm_backbone_matches_declared_output_shapes(name):
    backbone = build_timm_backbone(
        model_zoo.get_config("CenterNet2_R18_small", [*OFFLINE, "MODEL.TIMM.NAME", name]), None
    )
    outputs = backbone(torch.randn(2, 3, 256, 320))
    for key, shape in backbone.output_shape().items():
        assert outputs[key].shape == (2, shape.channels, 256 // shape.stride, 320 // shape.stride)


def test_timm_backbone_converts_input_to_its_rgb_normalization():
    cfg = model_zoo.get_config("CenterNet2_R18_small", OFFLINE)
    backbone, timm_inputs = build_timm_backbone(cfg, None).eval(), []
    backbone.trunk.register_forward_pre_hook(lambda _, inputs: timm_inputs.append(inputs[0]))
    red_as_bgr = torch.tensor([0.0, 0, 255]) - torch.tensor(cfg.MODEL.PIXEL_MEAN)
    backbone(red_as_bgr.view(1, 3, 1, 1).expand(1, 3, 32, 32))
    assert timm_inputs[0][0, :, 0, 0].tolist() == pytest.approx(
        [0.515 / 0.229, -0.456 / 0.224, -0.406 / 0.225], abs=1e-4
    )


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        (["MODEL.META_ARCHITECTURE", "CenterNetDetector"], "needs a box head"),
        (["MODEL.ROI_BOX_HEAD.CLASS_LOSS", "absent"], "not one of"),
        ([DENSE + "ONLY_PROPOSAL", False], "AS_PROPOSAL"),
        ([DENSE + "FPN_STRIDES", [4, 8]], "do not match the backbone"),
        (["MODEL.BACKBONE.NAME", "absent"], "absent"),
        (["MODEL.TIMM.NAME", "absent"], "timm has no model"),
        (["MODEL.DEVICE", "cuda:99"], "device"),
    ],
)
def test_conflicting_config_keys_raise(opts, message):
    with pytest.raises(ConfigError, match=message):
        build_detector(model_zoo.get_config("CenterNet2_demo", OFFLINE + opts))


@pytest.mark.parametrize(
    ("build_layer", "shapes"),
    [
        (lambda: torch.nn.Linear(64, 96), [(8, 64), (50, 64)]),
        (lambda: torch.nn.Conv2d(64, 64, 3, padding=1), [(1, 64, 20, 20), (1, 64, 4, 6)]),
    ],
)
def test_packed_weights_are_updated_with_input_shape_and_weights(build_layer, shapes):
    optimized = replace_with_optimized_modules(copy.deepcopy(builtin := build_layer()))
    with torch.no_grad():
        for shape in (*shapes, *shapes):
            for x in torch.randn(3, *shape):
                assert_near(optimized(x), builtin(x))
            assert_near(copy.deepcopy(optimized)(x), builtin(x))
            builtin.weight.mul_(2), optimized.weight.mul_(2)
