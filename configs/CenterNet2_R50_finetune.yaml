# For a custom dataset on a GPU. The classes, input size and schedule are auto-configured.
_BASE_: CenterNet2_R50_1x.yaml
VERSION: 2
MODEL:
  WEIGHTS: ""
  AUTO_MASKS: true
  BACKBONE:
    NAME: build_p67_timm_fpn_backbone
  TIMM:
    NAME: resnet50.a1_in1k
  CENTERNET:
    # With the official 0.25 and halved weights, the second stage's losses dominate the heatmap loss.
    HM_FOCAL_ALPHA: 0.5
    POS_WEIGHT: 1.0
    NEG_WEIGHT: 1.0
  ROI_HEADS:
    NMS_THRESH_TEST: 0.6
  ROI_MASK_HEAD:
    NUM_CONV: 4
INPUT:
  CUSTOM_AUG: ScaleJitter
  SCALE_RANGE: [0.7, 1.4]
  MIN_VISIBILITY: 0.25
  COLOUR_JITTER: 0.2
  FIT_SIZE_RANGE: [640, 1344]
  TRAIN_SIZE: 896
  MIN_SIZE_TEST: 896
  MAX_SIZE_TEST: 896
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: false
SOLVER:
  OPTIMIZER: AdamW
  IMS_PER_BATCH: 8
  BASE_LR: 0.0003
  BACKBONE_LR_FACTOR: 0.5
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_BIAS: 0.0
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_FACTOR: 0.01
  EMA_DECAY: 0.999
  CLIP_GRADIENTS:
    CLIP_TYPE: full_model
    CLIP_VALUE: 5.0
  AMP:
    ENABLED: true
