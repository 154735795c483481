# Trained on the boxes of LVIS and COCO, and the image-level labels of ImageNet-21K.
_BASE_: Base-Detic-SwinB.yaml
VERSION: 2
MODEL:
  WEIGHTS: Detic_LCOCOI21k_CLIP_SwinB_896b32_4x_ft4x_max-size
  DYNAMIC_CLASSIFIER: true
  ROI_HEADS:
    NUM_CLASSES: 22047
  ROI_BOX_HEAD:
    USE_FED_LOSS: false
