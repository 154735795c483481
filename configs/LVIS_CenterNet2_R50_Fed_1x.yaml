# CenterNet2 on LVIS v1 with the federated loss: the baseline of the LVISChallenge/ configs.
_BASE_: LVIS_CenterNet2_R50_1x.yaml
VERSION: 2
MODEL:
  ROI_BOX_HEAD:
    USE_SIGMOID_CE: true
    USE_FED_LOSS: true
