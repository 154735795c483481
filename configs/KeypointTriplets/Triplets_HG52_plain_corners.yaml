# The ablation: center pooling, and corner pooling without the cascade.
_BASE_: Triplets_HG52.yaml
VERSION: 2
MODEL:
  TRIPLETS:
    CASCADE_POOLING: false
