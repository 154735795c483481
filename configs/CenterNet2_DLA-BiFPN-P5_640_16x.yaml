# DLA-34 and a five-level BiFPN, trained with large-scale jitter.
_BASE_: CenterNet2_R50_1x.yaml
VERSION: 2
MODEL:
  WEIGHTS: ""
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_p37_dla_bifpn_backbone
  FPN:
    IN_FEATURES: [dla3, dla4, dla5]
  BIFPN:
    NUM_BIFPN: 3
  CENTERNET:
    POST_NMS_TOPK_TEST: 128
INPUT:
  FORMAT: RGB
  CUSTOM_AUG: EfficientDetResizeCrop
  MIN_SIZE_TEST: 608
  MAX_SIZE_TEST: 900
SOLVER:
  LR_SCHEDULER_NAME: WarmupCosineLR
  IMS_PER_BATCH: 64
  BASE_LR: 0.08
  MAX_ITER: 360000
TEST:
  EVAL_PERIOD: 7500
