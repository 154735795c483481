# DLA-34 aggregated into one feature map at stride 4, with one-layer towers.
VERSION: 2
MODEL:
  WEIGHTS: ""
  BACKBONE:
    NAME: build_dla_backbone
  PROPOSAL_GENERATOR:
    NAME: CenterNet
  CENTERNET:
    IN_FEATURES: [dla2]
    FPN_STRIDES: [4]
    SOI: [[0, 1000000]]
    NUM_CLS_CONVS: 1
    NUM_BOX_CONVS: 1
    REG_WEIGHT: 1.0
    MORE_POS: true
INPUT:
  CUSTOM_AUG: EfficientDetResizeCrop
  MIN_SIZE_TEST: 608
  MAX_SIZE_TEST: 900
SOLVER:
  BASE_LR: 0.08
