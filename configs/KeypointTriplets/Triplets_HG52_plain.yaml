# The ablation: the central region alone.
_BASE_: Triplets_HG52_plain_corners.yaml
VERSION: 2
MODEL:
  TRIPLETS:
    CENTRE_POOLING: false
