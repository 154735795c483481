# Trained on the boxes of LVIS without its rare classes.
_BASE_: Base-Detic.yaml
VERSION: 2
MODEL:
  WEIGHTS: BoxSup-C2_Lbase_CLIP_R5021k_640b64_4x
