"""CenterNet2_R50_1x as a LazyConfig, for Detectron2's `tools/lazyconfig_train_net.py`."""

import torch
from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.modeling import FPN, ResNet
from detectron2.modeling.backbone import BasicStem
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import MultiStepParamScheduler

from centernet2.modeling import CenterNet2


def build_clipped_sgd(params, clip_value, **kwargs):
    """Return `SGD(params, **kwargs)` that clips each gradient element to +-`clip_value`."""

    def clip_gradients(optimizer, *_):
        for group in optimizer.param_groups:
            torch.nn.utils.clip_grad_value_(group["params"], clip_value)

    optimizer = torch.optim.SGD(params, **kwargs)
    optimizer.register_step_pre_hook(clip_gradients)
    return optimizer


model = L(CenterNet2)(
    backbone=L(FPN)(
        bottom_up=L(ResNet)(
            stem=L(BasicStem)(norm="FrozenBN"),
            stages=L(ResNet.make_default_stages)(depth=50, stride_in_1x1=True, norm="FrozenBN"),
            out_features=["res3", "res4", "res5"],
            freeze_at=2,
        ),
        in_features="${.bottom_up.out_features}",
        out_channels=256,
        top_block=L(LastLevelP6P7)(in_channels=256, out_channels=256, in_feature="p5"),
    ),
    num_classes=80,
)

dataloader = model_zoo.get_config("common/data/coco.py").dataloader
dataloader.train.mapper.use_instance_mask = False

optimizer = model_zoo.get_config("common/optim.py").SGD
optimizer._target_ = build_clipped_sgd
optimizer.clip_value = 1.0

lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(MultiStepParamScheduler)(values=[1.0, 0.1, 0.01], milestones=[60000, 80000, 90000]),
    warmup_length=4000 / 90000,
    warmup_factor=0.00025,
)

train = model_zoo.get_config("common/train.py").train
train.init_checkpoint = "detectron2://ImageNetPretrained/MSRA/R-50.pkl"
train.output_dir = "./output/CenterNet2/CenterNet2_R50_1x"
