# For a custom dataset on a GPU: DINOv2 ViT-S/14 with a ResNet-18 detail branch, at a fixed size.
_BASE_: CenterNet2_R50_finetune.yaml
VERSION: 2
MODEL:
  BACKBONE:
    NAME: build_p67_vit_fpn_backbone
  TIMM:
    NAME: vit_small_patch14_dinov2.lvd142m
  VIT:
    DROP_PATH_RATE: 0.1
  CENTERNET:
    NUM_BOX_CONVS: 2
    PRE_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TRAIN: 512
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 256
    POSITIVE_FRACTION: 0.5
    # AP counts low-scoring detections too.
    SCORE_THRESH_TEST: 0.01
INPUT:
  CUSTOM_AUG: LargeScaleJitter
  SCALE_RANGE: [0.6, 1.6]
  ASPECT_RATIO_JITTER: 1.2
  MOSAIC_PROB: 0.5
  COLOUR_JITTER: 0.3
  HUE_JITTER: 0.02
  FIT_SIZE_RANGE: [448, 896]
DATALOADER:
  ASPECT_RATIO_GROUPING: false
  NUM_WORKERS: 12
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.0005
  BACKBONE_LR_FACTOR: 0.2
  LAYER_LR_DECAY: 0.85
  NO_WEIGHT_DECAY: [pos_embed, cls_token, reg_token, gamma, gamma_1, gamma_2]
