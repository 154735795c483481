# Detic's cascade on LVIS: ResNet-50, a classifier of CLIP embeddings, and class-agnostic masks.
# The configs in this directory describe the published models, and fine-tune them by default.
_BASE_: LVIS_CenterNet2_R50_1x
VERSION: 2
MODEL:
  META_ARCHITECTURE: CustomRCNN
  MASK_ON: true
  AUTO_MASKS: true
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_p67_timm_fpn_backbone
  TIMM:
    BASE_NAME: resnet50_in21k
  FPN:
    IN_FEATURES: [layer3, layer4, layer5]
  ROI_HEADS:
    NAME: DeticCascadeROIHeads
    IN_FEATURES: [p3, p4, p5]
  ROI_BOX_HEAD:
    USE_ZEROSHOT_CLS: true
    USE_SIGMOID_CE: true
    USE_FED_LOSS: true
  ROI_MASK_HEAD:
    NUM_CONV: 4
    CLS_AGNOSTIC_MASK: true
INPUT:
  FORMAT: RGB
  CUSTOM_AUG: EfficientDetResizeCrop
DATALOADER:
  DATASET_RATIO: [1, 4]
  DATASET_INPUT_SIZE: [640, 320]
  DATASET_INPUT_SCALE: [[0.1, 2.0], [0.5, 1.5]]
SOLVER:
  OPTIMIZER: AdamW
  LR_SCHEDULER_NAME: WarmupCosineLR
  IMS_PER_BATCH: 64
  BASE_LR: 0.0002
  WARMUP_ITERS: 1000
  WARMUP_FACTOR: 0.001
OUTPUT_DIR: ./output/Detic/auto
