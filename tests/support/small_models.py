"""A small, untrained model of each meta-architecture, and inputs that give it detections."""

import torch
from detectron2.structures import BitMasks, Boxes, Instances

from centernet2 import Detector, model_zoo
from centernet2.classes import Classes
from centernet2.config import CLASS_COUNT_KEYS
from centernet2.engine.optimizer import build_optimizer
from centernet2.engine.train_step import TrainStep
from centernet2.modeling import build_detector
from centernet2.modeling.two_stage.box_predictor import BoxPredictor
from centernet2.modeling.two_stage.prototypes import PrototypeClassifier

_COMMON_OVERRIDES = {
    "MODEL.TIMM.NAME": "resnet10t",
    "MODEL.TIMM.PRETRAINED": False,
    "MODEL.FPN.OUT_CHANNELS": 32,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 50,
    "MODEL.RFCN.CONV_DIM": 32,
    "INPUT.MIN_SIZE_TEST": 128,
    "INPUT.MAX_SIZE_TEST": 256,
    "TEST.DETECTIONS_PER_IMAGE": 20,
} | dict.fromkeys(CLASS_COUNT_KEYS, 3)
MODELS = {
    "CenterNet2": ("CenterNet2_demo", {}),
    "CenterNetDetector": (
        "CenterNet2_R18_small",
        {
            "MODEL.META_ARCHITECTURE": "CenterNetDetector",
            "MODEL.CENTERNET.ONLY_PROPOSAL": False,
            "MODEL.CENTERNET.WITH_AGN_HM": False,
            "MODEL.CENTERNET.USE_DEFORMABLE": True,
            "MODEL.ROI_BOX_HEAD.MULT_PROPOSAL_SCORE": False,
        },
    ),
    "RFCN": ("RFCN_R18_small", {}),
    "KeypointTriplets": ("Triplets_R18_small", {"MODEL.TRIPLETS.EMBEDDING_THRESH": 100.0}),
    "DoubleAnchorRCNN": ("DoubleAnchor_R18_small", {}),
}
# Sample sizes above the number of boxes, so that masked and unmasked sampling select the same.
SAMPLE_ALL = {
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 1000,
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 10000,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 50,
}
_LOSS = "MODEL.ROI_BOX_HEAD.CLASS_LOSS"
_RESNET = {
    "MODEL.BACKBONE.NAME": "build_p35_resnet_fpn_backbone",
    "MODEL.RESNETS.DEPTH": 18,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
    "MODEL.PIXEL_STD": [500.0] * 3,
}
# The components of CenterNet2_S.
_TOKEN_PYRAMID = {
    "MODEL.BACKBONE.NAME": "build_vit_backbone",
    "MODEL.TIMM.NAME": "test_vit",
    "MODEL.VIT.OUT_BLOCKS": (0, 1),
    "MODEL.VIT.TOKEN_STRIDE": 20,
    "MODEL.VIT.DETAIL_NAME": "test_resnet",
    "MODEL.VIT.DETAIL_FEATURES": ("res2",),
    "MODEL.VIT.MIXER_CHANNELS": 32,
    "MODEL.VIT.OUT_CHANNELS": 32,
    "MODEL.VIT.BOTTOM_UP_PATH": True,
    "MODEL.CENTERNET.IN_FEATURES": ["res3", "res4"],
    "MODEL.ROI_HEADS.IN_FEATURES": ["res3", "res4"],
    "MODEL.ROI_HEADS.PROTOTYPES": True,
    "SOLVER.OPTIMIZER": "Muon",
}
VARIANTS = [
    *((name, {}) for name in MODELS),
    *(("CenterNet2", {_LOSS: loss}) for loss in ("seesaw", "federated", "equalization")),
    ("CenterNet2", _RESNET),
    ("CenterNet2", _TOKEN_PYRAMID),
    ("RFCN", {"MODEL.RFCN.OHEM": False, "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": False}),
]


def build_small_config(name, device="cpu", overrides=()):
    config_name, model_overrides = MODELS[name]
    overrides = _COMMON_OVERRIDES | model_overrides | {"MODEL.DEVICE": device} | dict(overrides)
    return model_zoo.get_config(config_name, [item for pair in overrides.items() for item in pair])


def build_small_model(cfg):
    """Return a model with seeded weights, whose scores differ by more than rounding errors."""
    torch.manual_seed(0)
    model = build_detector(cfg)
    for name, module in model.named_modules():
        if name.endswith(("cls_score", "cls_logits", "agn_hm", "objectness_logits")):
            module.weight.data *= 5
        if isinstance(module, BoxPredictor):
            module.frequencies.records = [{"annotations": [{"category_id": 2}]}]
        if isinstance(module, PrototypeClassifier):
            module.class_prototypes.copy_(torch.randn(module.class_prototypes.shape))
    return model


def build_small_detector(name, device="cpu", overrides=()):
    cfg = build_small_config(name, device, overrides)
    return Detector(build_small_model(cfg).eval(), cfg, Classes.from_count(3))


def build_train_step(cfg, batches):
    model = build_small_model(cfg)
    return TrainStep(cfg, model, batches, build_optimizer(cfg, model))


def make_image(height=96, width=120, seed=0):
    """Return a uint8 image [height, width, 3] of smooth random colors plus noise."""
    generator = torch.Generator().manual_seed(seed)
    patches = torch.rand(1, 3, height // 12, width // 12, generator=generator)
    smooth = torch.nn.functional.interpolate(patches, (height, width), mode="bilinear")[0]
    noise = torch.rand(smooth.shape, generator=generator)
    return (200 * smooth + 55 * noise).byte().permute(1, 2, 0).contiguous().numpy()


def make_training_batch():
    """Return two model inputs: one with objects and an ignore region, and one with neither."""
    boxes = torch.tensor([[10.0, 12, 60, 50], [40, 20, 115, 90], [41, 21, 114, 89]])
    gt_instances = Instances(
        (96, 120),
        gt_boxes=Boxes(boxes),
        gt_classes=torch.tensor([0, 2, 2]),
        gt_head_boxes=Boxes(torch.cat([boxes[:, :2], boxes[:, :2] + 15], 1)),
        gt_has_head=torch.tensor([False, True, True]),
        gt_masks=BitMasks(torch.ones(3, 96, 120)),
    )
    images = [torch.from_numpy(make_image(seed=seed)).permute(2, 0, 1) for seed in range(2)]
    region = torch.tensor([[0.0, 55, 50, 96]])
    return [
        {"image": images[0], "instances": gt_instances, "ignore_regions": region},
        {"image": images[1], "instances": gt_instances[:0]},
    ]


def compute_matched_fraction(expected, actual, box_atol, score_atol):
    """Return the fraction of `expected` detections that `actual` matches within the tolerances."""
    assert len(expected) >= 3
    close = expected.pred_classes[:, None] == actual.pred_classes
    close &= (expected.scores[:, None] - actual.scores).abs() <= score_atol
    for name, tolerance in (
        ("pred_boxes", box_atol),
        ("pred_head_boxes", box_atol),
        ("box_masks", score_atol),
    ):
        if expected.has(name):
            actual_values, expected_values = (
                getattr(instances.get(name), "tensor", instances.get(name)).flatten(1)
                for instances in (actual, expected)
            )
            close &= (expected_values[:, None] - actual_values).abs().amax(2) <= tolerance
    return close.any(1).double().mean().item()
