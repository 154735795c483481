"""CenterNet2 on ViTDet's ViT-B backbone, with large-scale jitter. Requires Detectron2 main."""

from functools import partial

from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.data import transforms as T
from detectron2.modeling.backbone.fpn import LastLevelP6P7
from detectron2.modeling.backbone.vit import get_vit_lr_decay_rate

from .CenterNet2_R50_1x import dataloader, lr_multiplier, model, train  # noqa: F401

_vitdet = model_zoo.get_config("common/models/mask_rcnn_vitdet.py").model
_size = _vitdet.backbone.square_pad

model.update({key: _vitdet[key] for key in ("backbone", "pixel_mean", "pixel_std", "input_format")})
# P3 to P7, where ViTDet's Mask R-CNN has P2 to P6.
model.backbone.scale_factors = (2.0, 1.0, 0.5)
model.backbone.top_block = L(LastLevelP6P7)(in_channels=256, out_channels=256, in_feature="p5")

dataloader.train.mapper.image_format = model.input_format
dataloader.train.mapper.augmentations = [
    L(T.ResizeScale)(min_scale=0.1, max_scale=2.0, target_height=_size, target_width=_size),
    L(T.FixedSizeCrop)(crop_size=(_size, _size), pad=False),
    L(T.RandomFlip)(),
]
dataloader.test.mapper.augmentations = [
    L(T.ResizeShortestEdge)(short_edge_length=_size, max_size=_size)
]

optimizer = model_zoo.get_config("common/optim.py").AdamW
optimizer.params.lr_factor_func = partial(get_vit_lr_decay_rate, lr_decay_rate=0.7, num_layers=12)
optimizer.params.overrides = {"pos_embed": {"weight_decay": 0.0}}

train.amp.enabled = True
train.init_checkpoint = (
    "detectron2://ImageNetPretrained/MAE/mae_pretrain_vit_base.pth?matching_heuristics=True"
)
train.output_dir = "./output/CenterNet2/CenterNet2_ViTDet_B_1x"
