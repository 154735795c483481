# Trained on the boxes of LVIS.
_BASE_: Base-Detic-SwinB.yaml
VERSION: 2
MODEL:
  WEIGHTS: BoxSup-C2_L_CLIP_SwinB_896b32_4x
