# The LVIS recipe scaled down for the synthetic long-tailed dataset: boxes, trained from scratch.
_BASE_: ../CenterNet2_demo.yaml
VERSION: 2
MODEL:
  MASK_ON: false
  ROI_HEADS:
    SCORE_THRESH_TEST: 0.02
    NMS_THRESH_TEST: 0.5
DATALOADER:
  SAMPLER_TRAIN: RepeatFactorTrainingSampler
TEST:
  DETECTIONS_PER_IMAGE: 300
