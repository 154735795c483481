# CenterNet2 on Objects365 v1, with class-aware sampling.
_BASE_: CenterNet2_R50_1x.yaml
VERSION: 2
MODEL:
  CENTERNET:
    NUM_CLASSES: 365
  ROI_HEADS:
    NUM_CLASSES: 365
DATASETS:
  TRAIN: [objects365_train]
  TEST: [objects365_val]
DATALOADER:
  SAMPLER_TRAIN: ClassAwareSampler
TEST:
  DETECTIONS_PER_IMAGE: 300
