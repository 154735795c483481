# The fastest size for a custom dataset: CenterNet2_S with 40% of the tokens.
_BASE_: CenterNet2_S.yaml
VERSION: 2
MODEL:
  VIT:
    TOKEN_STRIDE: 32
