"""What CenterNet2, R-FCN and Double Anchor R-CNN share: the RPN, RoI heads and box predictor."""
