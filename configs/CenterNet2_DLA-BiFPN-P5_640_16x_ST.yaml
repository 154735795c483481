# With self-training on COCO's unlabeled images.
_BASE_: CenterNet2_DLA-BiFPN-P5_640_16x.yaml
VERSION: 2
DATASETS:
  TRAIN: [coco_2017_train, coco_un_yolov4_55_0.5]
