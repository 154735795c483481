# Trained on the boxes of LVIS, and the image-level labels of ImageNet's LVIS classes.
_BASE_: Base-Detic.yaml
VERSION: 2
MODEL:
  WEIGHTS: Detic_LI_CLIP_R5021k_640b64_4x_ft4x_max-size
