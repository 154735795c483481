# For a custom dataset on a CPU, in minutes. The input is that of CenterNet2_R18_small.
_BASE_: ../CenterNet2_R18_small.yaml
VERSION: 2
MODEL:
  META_ARCHITECTURE: RFCN
  BACKBONE:
    NAME: build_timm_backbone
  TIMM:
    OUT_FEATURES: [res4, res5]
    OUTPUT_STRIDE: 16
  PROPOSAL_GENERATOR:
    NAME: RPN
  ANCHOR_GENERATOR:
    SIZES: [[32, 64, 128, 256]]
  RPN:
    IN_FEATURES: [res4]
    CONV_DIMS: [256]
    PRE_NMS_TOPK_TRAIN: 3000
    PRE_NMS_TOPK_TEST: 3000
    POST_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TEST: 300
  RFCN:
    CONV_DIM: 256
  ROI_HEADS:
    NAME: PositionSensitiveROIHeads
    IN_FEATURES: [res5]
    BATCH_SIZE_PER_IMAGE: 128
    POSITIVE_FRACTION: 0.25
    IOU_THRESHOLDS: [0.5]
    NMS_THRESH_TEST: 0.3
  ROI_BOX_HEAD:
    MULT_PROPOSAL_SCORE: false
SOLVER:
  # A vote averages one linear layer over bins, and needs a higher learning rate than a deep head.
  BASE_LR: 0.005
  BACKBONE_LR_FACTOR: 0.05
OUTPUT_DIR: ./output/RFCN/auto
