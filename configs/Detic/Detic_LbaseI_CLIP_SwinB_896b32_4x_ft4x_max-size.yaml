# Trained on the boxes of LVIS without its rare classes,
# and the image-level labels of ImageNet's LVIS classes.
_BASE_: Base-Detic-SwinB.yaml
VERSION: 2
MODEL:
  WEIGHTS: Detic_LbaseI_CLIP_SwinB_896b32_4x_ft4x_max-size
