# The official file of this name has the same settings as the 4x one, schedule included.
_BASE_: CenterNet2_DLA-BiFPN-P3_4x.yaml
VERSION: 2
