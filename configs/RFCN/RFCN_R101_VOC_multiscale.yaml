# The paper's multi-scale training.
_BASE_: RFCN_R101_VOC.yaml
VERSION: 2
INPUT:
  MIN_SIZE_TRAIN: [400, 500, 600, 700, 800]
  MAX_SIZE_TRAIN: 1333
