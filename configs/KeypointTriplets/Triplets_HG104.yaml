# Two hourglasses, each with its own head in training.
_BASE_: Triplets_HG52.yaml
VERSION: 2
MODEL:
  HOURGLASS:
    DEPTH: 104
  TRIPLETS:
    IN_FEATURES: [stack1, stack2]
