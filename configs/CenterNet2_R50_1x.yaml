# Class-agnostic keypoint proposals, then three cascade stages, with the scores fused.
_BASE_: Base-R50-1x.yaml
VERSION: 2
MODEL:
  META_ARCHITECTURE: CenterNet2
  CENTERNET:
    ONLY_PROPOSAL: true
    WITH_AGN_HM: true
    POS_WEIGHT: 0.5
    NEG_WEIGHT: 0.5
    REG_WEIGHT: 1.0
    IGNORE_HIGH_FP: 0.85
    INFERENCE_TH: 0.0001
    PRE_NMS_TOPK_TRAIN: 4000
    NMS_TH_TRAIN: 0.9
    NMS_TH_TEST: 0.9
    POST_NMS_TOPK_TRAIN: 2000
    POST_NMS_TOPK_TEST: 256
  ROI_HEADS:
    NAME: CustomCascadeROIHeads
    IN_FEATURES: [p3, p4, p5, p6, p7]
    IOU_THRESHOLDS: [0.6]
    NMS_THRESH_TEST: 0.7
  ROI_BOX_CASCADE_HEAD:
    IOUS: [0.6, 0.7, 0.8]
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
    CLS_AGNOSTIC_BBOX_REG: true
    MULT_PROPOSAL_SCORE: true
SOLVER:
  BASE_LR: 0.02
