# Double Anchor R-CNN on the baseline's backbone, input and schedule.
_BASE_: FasterRCNN_R50_CrowdHuman.yaml
VERSION: 2
MODEL:
  META_ARCHITECTURE: DoubleAnchorRCNN
  PROPOSAL_GENERATOR:
    NAME: DoubleAnchorRPN
  ROI_HEADS:
    NAME: PairROIHeads
