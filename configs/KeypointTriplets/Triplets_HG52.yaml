# The keypoint-triplet CenterNet as published: one hourglass, trained from scratch on COCO.
VERSION: 2
MODEL:
  META_ARCHITECTURE: KeypointTriplets
  PIXEL_MEAN: [104.0136177, 114.0342201, 119.9165933]
  PIXEL_STD: [73.6027614, 69.8908182, 70.9150793]
  BACKBONE:
    NAME: build_hourglass_backbone
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
INPUT:
  CUSTOM_AUG: SquareCrop
  TRAIN_SIZE: 511
  SCALE_RANGE: [0.6, 1.3]
  COLOUR_JITTER: 0.4
  LIGHTING: 0.1
  CLIP_COLOURS: false
  MIN_SIZE_TEST: 0
DATALOADER:
  ASPECT_RATIO_GROUPING: false
  FILTER_EMPTY_ANNOTATIONS: false
SOLVER:
  # Without weight decay, this is Adam.
  OPTIMIZER: AdamW
  WEIGHT_DECAY: 0.0
  IMS_PER_BATCH: 48
  BASE_LR: 0.00025
  WARMUP_ITERS: 0
  STEPS: [450000]
  MAX_ITER: 480000
OUTPUT_DIR: ./output/KeypointTriplets/auto
