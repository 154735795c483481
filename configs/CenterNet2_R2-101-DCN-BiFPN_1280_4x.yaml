# Res2Net-101 with a deep BiFPN, on larger crops.
_BASE_: CenterNet2_R2-101-DCN_896_4x.yaml
VERSION: 2
MODEL:
  BACKBONE:
    NAME: build_res2net_bifpn_backbone
  BIFPN:
    NUM_BIFPN: 7
    OUT_CHANNELS: 288
INPUT:
  TRAIN_SIZE: 1280
