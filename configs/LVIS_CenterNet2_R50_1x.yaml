# CenterNet2 on LVIS v1, with softmax and repeat-factor sampling.
_BASE_: CenterNet2_R50_1x.yaml
VERSION: 2
MODEL:
  CENTERNET:
    NUM_CLASSES: 1203
  ROI_HEADS:
    NUM_CLASSES: 1203
    SCORE_THRESH_TEST: 0.02
    NMS_THRESH_TEST: 0.5
DATASETS:
  TRAIN: [lvis_v1_train]
  TEST: [lvis_v1_val]
DATALOADER:
  SAMPLER_TRAIN: RepeatFactorTrainingSampler
  REPEAT_THRESHOLD: 0.001
TEST:
  DETECTIONS_PER_IMAGE: 300
