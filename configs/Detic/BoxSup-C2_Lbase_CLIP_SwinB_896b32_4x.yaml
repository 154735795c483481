# Trained on the boxes of LVIS without its rare classes.
_BASE_: Base-Detic-SwinB.yaml
VERSION: 2
MODEL:
  WEIGHTS: BoxSup-C2_Lbase_CLIP_SwinB_896b32_4x
