# The input and schedule of xg-chu/CrowdDet: full bodies, 30 epochs, and no limit on detections.
VERSION: 2
MODEL:
  ROI_HEADS:
    NUM_CLASSES: 1
    SCORE_THRESH_TEST: 0.01
    NMS_THRESH_TEST: 0.5
DATASETS:
  TRAIN: [crowdhuman_train]
  TEST: [crowdhuman_val]
INPUT:
  MIN_SIZE_TRAIN: [800]
  MAX_SIZE_TRAIN: 1400
  MAX_SIZE_TEST: 1400
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.02
  MAX_ITER: 28125
  STEPS: [22500, 25312]
  WARMUP_ITERS: 800
  WARMUP_FACTOR: 0.33
TEST:
  DETECTIONS_PER_IMAGE: -1
OUTPUT_DIR: ./output/DoubleAnchor/auto
