# The ablation: cascade corner pooling alone.
_BASE_: Triplets_HG52.yaml
VERSION: 2
MODEL:
  TRIPLETS:
    CENTRAL_REGION: false
