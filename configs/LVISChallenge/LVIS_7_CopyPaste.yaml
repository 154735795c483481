# Optional, and not in the entry: large-scale jitter and copy-paste, as in Ghiasi et al. (2021).
_BASE_: LVIS_7_LargerInput.yaml
VERSION: 2
INPUT:
  CUSTOM_AUG: LargeScaleJitter
  TRAIN_SIZE: 1024
  COPY_PASTE_PROB: 0.5
