# 101 layers, with deformable convolution in res4, res5 and the dense head.
_BASE_: CenterNet2_R50_1x.yaml
VERSION: 2
MODEL:
  RESNETS:
    DEPTH: 101
    DEFORM_MODULATED: true
    DEFORM_ON_PER_STAGE: [false, false, true, true]
  CENTERNET:
    USE_DEFORMABLE: true
  ROI_HEADS:
    IN_FEATURES: [p3, p4]
SOLVER:
  MAX_ITER: 180000
