"""Models that are built without a `CfgNode` equal those of the official configs."""

import pytest
import torch
from config_opts import TINY_BACKBONE
from detectron2.config import LazyConfig, instantiate
from detectron2.modeling import build_backbone, build_proposal_generator
from detectron2.utils.events import EventStorage
from small_models import make_training_batch

from centernet2 import model_zoo
from centernet2.errors import ConfigError
from centernet2.modeling import (
    BoxPredictor,
    CenterNet2,
    CenterNetDetector,
    CustomCascadeROIHeads,
    CustomROIHeads,
    build_detector,
)
from centernet2.modeling.class_losses import SeesawLoss

WIDTH = 32
OPTS = [
    *TINY_BACKBONE,
    *("MODEL.BACKBONE.NAME", "build_p67_timm_fpn_backbone", "MODEL.FPN.OUT_CHANNELS", WIDTH),
]
BUILDERS = {
    "CenterNet2_R50_1x": lambda backbone: CenterNet2(backbone=backbone),
    "CenterNet2-F_R50_1x": lambda backbone: CenterNet2(
        backbone=backbone, roi_heads=CustomROIHeads(in_channels=WIDTH)
    ),
    "CenterNet-FPN_R50_1x": lambda backbone: CenterNetDetector(backbone=backbone),
}


def compute_losses(model):
    torch.manual_seed(0)
    with EventStorage():
        return model(make_training_batch())


def get_hyperparameters(model):
    """Return the hyperparameters that random weights on a small image do not exercise."""
    names = (
        *("assigner", "criterion", "train_decoder", "test_decoder", "batch_size_per_image"),
        *("positive_fraction", "test_score_thresh", "test_nms_thresh", "test_topk_per_image"),
        "fuse_scores",
    )
    return {
        (path, name): getattr(module, name)
        for path, module in model.named_modules()
        for name in names
        if hasattr(module, name)
    }


@pytest.mark.parametrize("name", BUILDERS)
def test_default_arguments_match_official_config(name):
    cfg = model_zoo.get_config(name, OPTS)
    expected, actual = build_detector(cfg), BUILDERS[name](build_backbone(cfg))
    actual.load_state_dict(expected.state_dict())
    assert get_hyperparameters(actual) == get_hyperparameters(expected)
    torch.testing.assert_close(compute_losses(actual), compute_losses(expected))


def test_each_cascade_stage_gets_a_copy_of_the_class_loss():
    roi_heads = CustomCascadeROIHeads(
        num_classes=3,
        in_channels=2,
        class_loss=SeesawLoss(num_classes=3),
        predictor_kwargs={"test_score_thresh": 0.3},
    )
    assert len({predictor.class_loss for predictor in roi_heads.box_predictor}) == 3
    assert roi_heads.box_predictor[2].cls_score.out_features == 3 + 2
    assert roi_heads.box_predictor[2].test_score_thresh == 0.3
    with pytest.raises(ConfigError, match="3 classes, but `num_classes` is 80"):
        BoxPredictor(8, class_loss=SeesawLoss(num_classes=3))


def test_score_fusion_applies_sigmoid_to_rpn_logits():
    rpn_opts = ["MODEL.PROPOSAL_GENERATOR.NAME", "RPN", "MODEL.RPN.IN_FEATURES", ["p4"]]
    cfg = model_zoo.get_config("CenterNet2_R50_1x", OPTS + rpn_opts)
    backbone = build_backbone(cfg)
    rpn = build_proposal_generator(cfg, backbone.output_shape())
    model = CenterNet2(backbone=backbone, proposal_generator=rpn)
    assert [predictor.objectness_is_logit for predictor in model.roi_heads.box_predictor] == [
        True
    ] * 3


def test_lazy_config_has_official_schedule_and_gradient_clipping():
    cfg = LazyConfig.load(str(model_zoo.CONFIG_DIR / "lazy" / "CenterNet2_R50_1x.py"))
    solver_cfg = model_zoo.get_config("CenterNet2_R50_1x").SOLVER
    multiplier = instantiate(cfg.lr_multiplier)
    iterations = 0, solver_cfg.WARMUP_ITERS, *solver_cfg.STEPS
    assert [multiplier((iteration + 1e-6) / cfg.train.max_iter) for iteration in iterations] == (
        pytest.approx([solver_cfg.WARMUP_FACTOR, 1, 0.1, 0.01], rel=1e-4)
    )
    cfg.optimizer.params.model = layer = torch.nn.Linear(1, 1, bias=False)
    optimizer = instantiate(cfg.optimizer)
    layer.weight.data.zero_()
    layer.weight.grad = torch.full((1, 1), 50.0)
    optimizer.step()
    expected_step = solver_cfg.BASE_LR * solver_cfg.CLIP_GRADIENTS.CLIP_VALUE
    assert layer.weight.item() == pytest.approx(-expected_step)
