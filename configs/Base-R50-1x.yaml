# ResNet-50 with P3 to P7, trained on COCO for 12 epochs.
VERSION: 2
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl
  BACKBONE:
    NAME: build_p67_resnet_fpn_backbone
  RESNETS:
    OUT_FEATURES: [res3, res4, res5]
  FPN:
    IN_FEATURES: [res3, res4, res5]
  PROPOSAL_GENERATOR:
    NAME: CenterNet
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
SOLVER:
  IMS_PER_BATCH: 16
  MAX_ITER: 90000
  STEPS: [60000, 80000]
  WARMUP_ITERS: 4000
  WARMUP_FACTOR: 0.00025
  CLIP_GRADIENTS:
    ENABLED: true
OUTPUT_DIR: ./output/CenterNet2/auto
