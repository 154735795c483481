# CenterNet2 with masks on a single feature map, for nuImages.
_BASE_: [CenterNet2_R50_1x.yaml, Base-DLA-S4.yaml]
VERSION: 2
MODEL:
  MASK_ON: true
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  CENTERNET:
    POST_NMS_TOPK_TEST: 128
  ROI_HEADS:
    NUM_CLASSES: 10
    IN_FEATURES: [dla2]
  ROI_MASK_HEAD:
    NUM_CONV: 4
INPUT:
  FORMAT: RGB
  MASK_FORMAT: bitmask
DATASETS:
  TRAIN: [nuimages_train]
  TEST: [nuimages_val]
SOLVER:
  IMS_PER_BATCH: 64
  MAX_ITER: 180000
  STEPS: [120000, 160000]
