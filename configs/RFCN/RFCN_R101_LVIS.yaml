# Not in the paper: 1,203 classes, with the federated loss and repeat-factor sampling.
_BASE_: RFCN_R101_COCO_multiscale.yaml
VERSION: 2
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[32, 64, 128, 256, 512]]
  PROPOSAL_GENERATOR:
    MIN_SIZE: 0
  ROI_HEADS:
    NUM_CLASSES: 1203
  ROI_BOX_HEAD:
    CLASS_LOSS: federated
DATASETS:
  TRAIN: [lvis_v1_train]
  TEST: [lvis_v1_val]
DATALOADER:
  SAMPLER_TRAIN: RepeatFactorTrainingSampler
  REPEAT_THRESHOLD: 0.001
TEST:
  DETECTIONS_PER_IMAGE: 300
