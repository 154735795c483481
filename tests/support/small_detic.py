"""A small Detic checkpoint in the published layout: no config, no names, and LVIS's classes."""

import torch

from centernet2 import model_zoo
from centernet2.modeling import build_detector

NAME = "Detic_LI_CLIP_R5021k_640b64_4x_ft4x_max-size"
EMBEDDING_DIM = 16
OPTS = [
    *("MODEL.DEVICE", "cpu", "MODEL.TIMM.BASE_NAME", "resnet18", "MODEL.FPN.OUT_CHANNELS", 64),
    *("MODEL.ROI_BOX_HEAD.FC_DIM", 32, "MODEL.ROI_BOX_HEAD.ZEROSHOT_WEIGHT_DIM", EMBEDDING_DIM),
    *("MODEL.ROI_MASK_HEAD.CONV_DIM", 8, "MODEL.CENTERNET.NUM_BOX_CONVS", 1),
    *("MODEL.CENTERNET.POST_NMS_TOPK_TEST", 20, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 16),
    *("INPUT.MIN_SIZE_TEST", 96, "INPUT.MAX_SIZE_TEST", 160, "INPUT.TRAIN_SIZE", 96),
    *("TEST.DETECTIONS_PER_IMAGE", 20, "MODEL.ROI_BOX_HEAD.NORM_TEMP", 5.0),
]


def write_small_checkpoint(directory):
    """Write `NAME`.pth with seeded weights, for loading with `OPTS`, and return its path."""
    torch.manual_seed(0)
    weights = build_detector(model_zoo.get_config(NAME, OPTS)).state_dict()
    for name, tensor in weights.items():
        if name.endswith("bn2.weight"):  # timm initializes these to zero.
            tensor.fill_(0.5)
        if name.endswith("agn_hm.weight"):
            tensor *= 10
    torch.save({"model": weights, "iteration": 89999}, directory / f"{NAME}.pth")
    return directory / f"{NAME}.pth"
