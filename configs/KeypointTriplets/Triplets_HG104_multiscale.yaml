# The paper's multi-scale testing, with box merging.
_BASE_: Triplets_HG104.yaml
VERSION: 2
TEST:
  AUG:
    ENABLED: true
