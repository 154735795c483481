# +2x: twice the schedule.
_BASE_: LVIS_1_Mask.yaml
VERSION: 2
SOLVER:
  MAX_ITER: 180000
  STEPS: [120000, 160000]
