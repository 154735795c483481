# For a custom head-body dataset on a CPU, in minutes. The input is that of CenterNet2_R18_small.
_BASE_: ../CenterNet2_R18_small.yaml
VERSION: 2
MODEL:
  META_ARCHITECTURE: DoubleAnchorRCNN
  PROPOSAL_GENERATOR:
    NAME: DoubleAnchorRPN
  ANCHOR_GENERATOR:
    SIZES: [[32, 48], [72, 108], [160, 240]]
    ASPECT_RATIOS: [[1.0, 2.0, 3.0]]
  DOUBLE_ANCHOR:
    HEAD_ANCHOR_SIZES: [[14, 22], [34, 52], [80, 120]]
    HEAD_ASPECT_RATIOS: [[1.0]]
  RPN:
    IN_FEATURES: [p3, p4, p5]
    PRE_NMS_TOPK_TRAIN: 1000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TEST: 200
  ROI_HEADS:
    NAME: PairROIHeads
    IOU_THRESHOLDS: [0.5]
    SCORE_THRESH_TEST: 0.01
    NMS_THRESH_TEST: 0.5
  ROI_BOX_HEAD:
    MULT_PROPOSAL_SCORE: false
TEST:
  DETECTIONS_PER_IMAGE: -1
OUTPUT_DIR: ./output/DoubleAnchor/auto
