_BASE_: RFCN_R50_VOC.yaml
VERSION: 2
MODEL:
  WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-101.pkl
  RESNETS:
    DEPTH: 101
