# With the FCOS variant of the BiFPN.
_BASE_: CenterNet2_DLA-BiFPN-P5_640_16x_ST.yaml
VERSION: 2
MODEL:
  BACKBONE:
    NAME: build_p37_fcos_dla_bifpn_backbone
