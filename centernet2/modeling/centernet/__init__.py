"""The CenterNet dense head: a one-stage detector, and the proposal generator of CenterNet2.

Shapes in this package:
    N: images in the batch.        M: objects in the batch.
    L: pyramid levels.             K: classes.
    G: feature locations of one image over all levels, finest level first, in row-major order.

Boxes are (x1, y1, x2, y2) in pixels. Distances are from a location to the (left, top, right,
bottom) sides of a box, in strides of the location's level.
"""

from centernet2.modeling.centernet.meta_arch import CenterNetDetector
from centernet2.modeling.centernet.proposal_generator import CenterNet

__all__ = ["CenterNet", "CenterNetDetector"]
