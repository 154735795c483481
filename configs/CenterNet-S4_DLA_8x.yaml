# The one-stage detector on a single feature map, as in "Objects as Points".
_BASE_: Base-DLA-S4.yaml
VERSION: 2
MODEL:
  META_ARCHITECTURE: CenterNetDetector
  PIXEL_STD: [57.375, 57.12, 58.395]
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
DATALOADER:
  NUM_WORKERS: 8
SOLVER:
  LR_SCHEDULER_NAME: WarmupCosineLR
  IMS_PER_BATCH: 128
  MAX_ITER: 90000
  CLIP_GRADIENTS:
    ENABLED: true
TEST:
  EVAL_PERIOD: 7500
OUTPUT_DIR: ./output/CenterNet2/auto
