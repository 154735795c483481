# +Test-aug: the previous config's weights, at nine sizes with horizontal flips.
_BASE_: LVIS_7_LargerInput.yaml
VERSION: 2
TEST:
  AUG:
    ENABLED: true
    MIN_SIZES: [400, 500, 600, 700, 800, 900, 1000, 1100, 1200]
    MAX_SIZE: 4000
    FLIP: true
