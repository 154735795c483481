# +FPN2-6: half the stride on every level, for small objects and for masks.
_BASE_: LVIS_2_2x.yaml
VERSION: 2
MODEL:
  BACKBONE:
    NAME: build_resnet_fpn_backbone
  RESNETS:
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
  CENTERNET:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    FPN_STRIDES: [4, 8, 16, 32, 64]
    SOI: [[0, 40], [32, 80], [64, 160], [128, 320], [256, 10000000]]
  ROI_HEADS:
    IN_FEATURES: [p2, p3, p4, p5]
