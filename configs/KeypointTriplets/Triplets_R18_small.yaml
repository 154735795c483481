# For a custom dataset on a CPU, in minutes. The input is that of CenterNet2_R18_small.
_BASE_: ../CenterNet2_R18_small.yaml
VERSION: 2
MODEL:
  META_ARCHITECTURE: KeypointTriplets
  TIMM:
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
    OUT_CHANNELS: 64
  TRIPLETS:
    IN_FEATURES: [p2]
  ROI_BOX_HEAD:
    MULT_PROPOSAL_SCORE: false
SOLVER:
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 0.125
OUTPUT_DIR: ./output/KeypointTriplets/auto
