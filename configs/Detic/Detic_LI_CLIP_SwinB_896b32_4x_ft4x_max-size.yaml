# Trained on the boxes of LVIS, and the image-level labels of ImageNet's LVIS classes.
_BASE_: Base-Detic-SwinB.yaml
VERSION: 2
MODEL:
  WEIGHTS: Detic_LI_CLIP_SwinB_896b32_4x_ft4x_max-size
