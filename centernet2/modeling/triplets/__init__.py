"""CenterNet with keypoint triplets (Duan et al., 2019): two corners, verified by a center.

Shapes: N images or test-time views, K classes, H x W feature locations with C channels, M
ground-truth objects, and T keypoints kept per type. Points are (x, y) and boxes (x1, y1, x2, y2).
"Feature coordinates" are in units of one feature location.
"""

from centernet2.modeling.triplets.meta_arch import KeypointTriplets

__all__ = ["KeypointTriplets"]
