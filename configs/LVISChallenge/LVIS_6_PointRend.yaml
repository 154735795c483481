# +PointRend: a 7x7 mask from P2, refined point by point to 224x224.
_BASE_: LVIS_5_DCN.yaml
VERSION: 2
MODEL:
  ROI_MASK_HEAD:
    NAME: PointRendMaskHead
    POOLER_TYPE: ""
    POINT_HEAD_ON: true
  POINT_HEAD:
    NUM_CLASSES: 1203
INPUT:
  MASK_FORMAT: bitmask
