# Trained on VOC 2007 and 2012, and evaluated on VOC 2007's test set.
_BASE_: Base-RFCN.yaml
VERSION: 2
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[128, 256, 512]]
  ROI_HEADS:
    NUM_CLASSES: 20
DATASETS:
  TRAIN: [voc_2007_trainval, voc_2012_trainval]
  TEST: [voc_2007_test]
SOLVER:
  MAX_ITER: 30000
  STEPS: [20000]
