# The ablation's baseline: pairs of corners.
_BASE_: CornerNet_HG52_cascade.yaml
VERSION: 2
MODEL:
  TRIPLETS:
    CASCADE_POOLING: false
