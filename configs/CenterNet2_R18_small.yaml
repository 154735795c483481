# For a custom dataset on a CPU, in minutes: a small backbone, three levels and narrow heads.
_BASE_: CenterNet2_R50_finetune.yaml
VERSION: 2
MODEL:
  BACKBONE:
    NAME: build_p35_timm_fpn_backbone
  TIMM:
    NAME: resnet18.tv_in1k
  FPN:
    OUT_CHANNELS: 96
  CENTERNET:
    IN_FEATURES: [p3, p4, p5]
    FPN_STRIDES: [8, 16, 32]
    SOI: [[0, 64], [48, 160], [128, 10000000]]
    NUM_BOX_CONVS: 2
    PRE_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TEST: 128
  ROI_HEADS:
    IN_FEATURES: [p3, p4, p5]
    BATCH_SIZE_PER_IMAGE: 96
    POSITIVE_FRACTION: 0.5
  ROI_BOX_HEAD:
    FC_DIM: 256
  ROI_MASK_HEAD:
    NUM_CONV: 2
    CONV_DIM: 64
INPUT:
  SCALE_RANGE: [0.8, 1.25]
  FIT_SIZE_RANGE: [320, 640]
  TRAIN_SIZE: 512
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 512
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.001
  BACKBONE_LR_FACTOR: 0.25
  AMP:
    ENABLED: false
