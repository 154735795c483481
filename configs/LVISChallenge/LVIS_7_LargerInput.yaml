# +Larger input: the short sides of the released ResNeXt model. The slides give none.
_BASE_: LVIS_6_PointRend.yaml
VERSION: 2
INPUT:
  MIN_SIZE_TRAIN: [480, 960]
  MIN_SIZE_TRAIN_SAMPLING: range
