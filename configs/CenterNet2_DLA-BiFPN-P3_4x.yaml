# The real-time model: DLA-34 and a three-level BiFPN.
_BASE_: CenterNet2_R50_1x.yaml
VERSION: 2
MODEL:
  # The official file inherits ResNet-50's weights, none of which match DLA-34.
  WEIGHTS: ""
  BACKBONE:
    NAME: build_p35_fcos_dla_bifpn_backbone
  DLA:
    NORM: SyncBN
  FPN:
    IN_FEATURES: [dla3, dla4, dla5]
  BIFPN:
    NUM_LEVELS: 3
    NUM_BIFPN: 4
  CENTERNET:
    IN_FEATURES: [p3, p4, p5]
    FPN_STRIDES: [8, 16, 32]
    SOI: [[0, 64], [48, 192], [128, 1000000]]
    POST_NMS_TOPK_TEST: 128
  ROI_HEADS:
    IN_FEATURES: [p3, p4, p5]
INPUT:
  MIN_SIZE_TRAIN: [256, 288, 320, 352, 384, 416, 448, 480, 512, 544, 576, 608]
  MAX_SIZE_TRAIN: 900
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 736
SOLVER:
  MAX_ITER: 360000
  STEPS: [300000, 340000]
