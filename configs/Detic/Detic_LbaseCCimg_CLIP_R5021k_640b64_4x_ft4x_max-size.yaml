# Trained on the boxes of LVIS without its rare classes,
# and the image-level labels of Conceptual Captions.
_BASE_: Base-Detic.yaml
VERSION: 2
MODEL:
  WEIGHTS: Detic_LbaseCCimg_CLIP_R5021k_640b64_4x_ft4x_max-size
