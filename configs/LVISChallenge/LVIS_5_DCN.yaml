# +DCN: modulated deformable convolution in res4, res5 and the dense head.
_BASE_: LVIS_4_X101.yaml
VERSION: 2
MODEL:
  RESNETS:
    DEFORM_ON_PER_STAGE: [false, false, true, true]
    DEFORM_MODULATED: true
  CENTERNET:
    USE_DEFORMABLE: true
