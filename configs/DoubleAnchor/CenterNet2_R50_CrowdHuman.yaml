# The second baseline: CenterNet2, for body boxes only, with as many proposals as the others.
_BASE_: [../CenterNet2_R50_1x.yaml, Base-CrowdHuman.yaml]
VERSION: 2
MODEL:
  CENTERNET:
    POST_NMS_TOPK_TEST: 1000
SOLVER:
  # The heatmap loss needs CenterNet2's learning rate warmup.
  WARMUP_ITERS: 4000
  WARMUP_FACTOR: 0.00025
