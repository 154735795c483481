# Trained on the boxes of LVIS without its rare classes,
# and the image-level labels of ImageNet's LVIS classes.
_BASE_: Base-Detic.yaml
VERSION: 2
MODEL:
  WEIGHTS: Detic_LbaseI_CLIP_R5021k_640b64_4x_ft4x_max-size
