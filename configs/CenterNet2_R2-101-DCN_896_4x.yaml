# Res2Net-101. As in the official file, the input is BGR although the mean is in RGB order.
_BASE_: Base-101-DCN.yaml
VERSION: 2
MODEL:
  WEIGHTS: output/r2_101.pkl
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_p67_res2net_fpn_backbone
  RESNETS:
    WIDTH_PER_GROUP: 26
INPUT:
  CUSTOM_AUG: EfficientDetResizeCrop
  TRAIN_SIZE: 896
SOLVER:
  LR_SCHEDULER_NAME: WarmupCosineLR
  IMS_PER_BATCH: 32
  BASE_LR: 0.04
TEST:
  EVAL_PERIOD: 7500
