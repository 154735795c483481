# The demo's model: boxes and masks, trained from scratch on small synthetic images.
_BASE_: CenterNet2_R18_small.yaml
VERSION: 2
MODEL:
  MASK_ON: true
  AUTO_MASKS: false
  TIMM:
    NAME: resnet10t
    PRETRAINED: false
    OUT_FEATURES: [res3, res4]
  FPN:
    IN_FEATURES: [res3, res4]
    OUT_CHANNELS: 64
  CENTERNET:
    IN_FEATURES: [p3, p4]
    FPN_STRIDES: [8, 16]
    SOI: [[0, 64], [48, 10000000]]
    POST_NMS_TOPK_TRAIN: 64
    POST_NMS_TOPK_TEST: 48
  ROI_HEADS:
    IN_FEATURES: [p3, p4]
    BATCH_SIZE_PER_IMAGE: 32
  ROI_MASK_HEAD:
    POOLER_RESOLUTION: 10
    CLS_AGNOSTIC_MASK: true
    CONV_DIM: 32
INPUT:
  FIT_SIZE_RANGE: [160, 160]
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 1.0
TEST:
  DETECTIONS_PER_IMAGE: 30
