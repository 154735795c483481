# One box head instead of the cascade.
_BASE_: CenterNet2_R50_1x.yaml
VERSION: 2
MODEL:
  ROI_HEADS:
    NAME: CustomROIHeads
