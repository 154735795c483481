# Swin-B at size 896.
_BASE_: Base-Detic.yaml
VERSION: 2
MODEL:
  BACKBONE:
    NAME: build_swintransformer_fpn_backbone
  SWIN:
    SIZE: B-22k
  FPN:
    IN_FEATURES: [swin1, swin2, swin3]
INPUT:
  TRAIN_SIZE: 896
SOLVER:
  IMS_PER_BATCH: 32
  BASE_LR: 0.0001
  MAX_ITER: 180000
