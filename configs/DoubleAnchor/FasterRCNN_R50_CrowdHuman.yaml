# The baseline: Faster R-CNN with an FPN and tall anchors, for body boxes only.
_BASE_: Base-CrowdHuman.yaml
VERSION: 2
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl
  BACKBONE:
    NAME: build_resnet_fpn_backbone
  RESNETS:
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
    ASPECT_RATIOS: [[1.0, 2.0, 3.0]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    SMOOTH_L1_BETA: 1.0
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
  ROI_HEADS:
    NAME: CustomROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
    POSITIVE_FRACTION: 0.5
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
    CLS_AGNOSTIC_BBOX_REG: true
    SMOOTH_L1_BETA: 1.0
