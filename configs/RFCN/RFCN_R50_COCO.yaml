# The paper's COCO schedule, on the 2017 splits.
_BASE_: Base-RFCN.yaml
VERSION: 2
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
SOLVER:
  MAX_ITER: 120000
  STEPS: [90000]
