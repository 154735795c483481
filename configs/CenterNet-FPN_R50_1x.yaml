# The dense head alone, as a one-stage detector.
_BASE_: Base-R50-1x.yaml
VERSION: 2
MODEL:
  META_ARCHITECTURE: CenterNetDetector
  CENTERNET:
    MORE_POS: true
SOLVER:
  BASE_LR: 0.01
