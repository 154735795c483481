# For a custom dataset, and the default on a CPU: narrow heads on a frozen DINOv2 ViT-S/14.
_BASE_: CenterNet2_R18_small.yaml
VERSION: 2
MODEL:
  BACKBONE:
    NAME: build_vit_backbone
    FREEZE_AT: 2
  TIMM:
    NAME: vit_small_patch14_dinov2.lvd142m
  VIT:
    FREEZE_BLOCKS: 12
    OUT_BLOCKS: [5, 8, 11]
    TOKEN_STRIDE: 20
    DETAIL_FEATURES: [res2]
    MIXER_CHANNELS: 128
    OUT_CHANNELS: 64
    BOTTOM_UP_PATH: true
  CENTERNET:
    IN_FEATURES: [res3, res4, res5]
    NUM_BOX_CONVS: 1
    PRE_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TRAIN: 128
  ROI_HEADS:
    IN_FEATURES: [res3, res4, res5]
    PROTOTYPES: true
    # AP counts low-scoring detections too.
    SCORE_THRESH_TEST: 0.01
  ROI_BOX_HEAD:
    FC_DIM: 128
    POOLER_RESOLUTION: 5
INPUT:
  # A short run sees one or two views of each image, which should resemble the test input.
  SCALE_RANGE: [0.9, 1.12]
SOLVER:
  OPTIMIZER: Muon
  BASE_LR: 0.003
