# The largest model, with self-training and a larger test size.
_BASE_: CenterNet2_R2-101-DCN-BiFPN_1280_4x.yaml
VERSION: 2
INPUT:
  FORMAT: RGB
  TEST_INPUT_TYPE: square
  TEST_SIZE: 1560
DATASETS:
  TRAIN: [coco_2017_train, coco_un_yolov4_55_0.5]
