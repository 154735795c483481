# +Mask: Mask R-CNN's head.
_BASE_: ../LVIS_CenterNet2_R50_Fed_1x.yaml
VERSION: 2
MODEL:
  MASK_ON: true
  ROI_MASK_HEAD:
    NUM_CONV: 4
    POOLER_RESOLUTION: 14
