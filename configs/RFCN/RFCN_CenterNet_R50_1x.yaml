# Not in the paper: the position-sensitive head on CenterNet2's FPN and proposals.
_BASE_: ../CenterNet2_R50_1x.yaml
VERSION: 2
MODEL:
  META_ARCHITECTURE: RFCN
  CENTERNET:
    POST_NMS_TOPK_TRAIN: 300
  RFCN:
    CONV_DIM: 256
  ROI_HEADS:
    NAME: PositionSensitiveROIHeads
    BATCH_SIZE_PER_IMAGE: 128
    IOU_THRESHOLDS: [0.5]
    NMS_THRESH_TEST: 0.5
OUTPUT_DIR: ./output/RFCN/auto
