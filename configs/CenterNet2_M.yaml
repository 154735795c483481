# For a custom dataset, and the default on a GPU: CenterNet2_S with more tokens and wider heads.
_BASE_: CenterNet2_S.yaml
VERSION: 2
MODEL:
  VIT:
    TOKEN_STRIDE: 16
    MIXER_CHANNELS: 192
    OUT_CHANNELS: 96
  CENTERNET:
    NUM_BOX_CONVS: 2
  ROI_BOX_HEAD:
    FC_DIM: 256
    POOLER_RESOLUTION: 7
INPUT:
  SCALE_RANGE: [0.8, 1.25]
  FIT_SIZE_RANGE: [384, 768]
DATALOADER:
  NUM_WORKERS: 8
SOLVER:
  IMS_PER_BATCH: 8
