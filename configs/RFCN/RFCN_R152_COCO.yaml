# Detectron2 publishes no ImageNet weights for ResNet-152, so this is torchvision's, through timm.
_BASE_: RFCN_R50_COCO.yaml
VERSION: 2
MODEL:
  WEIGHTS: ""
  BACKBONE:
    NAME: build_timm_backbone
  TIMM:
    NAME: resnet152.tv_in1k
    OUT_FEATURES: [res4, res5]
    OUTPUT_STRIDE: 16
