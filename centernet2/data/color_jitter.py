"""Color jitter augmentation."""

import cv2
import numpy as np
from detectron2.data import transforms as T

# All in BGR order. The principal components of COCO's colors are CornerNet's.
_GRAY_WEIGHTS = np.array([0.114, 0.587, 0.299])
_EIGENVALUES = np.array([0.2141788, 0.01817699, 0.00341571])
_EIGENVECTORS = np.array(
    [
        [-0.58752847, -0.69563484, 0.41340352],
        [-0.5832747, 0.00994535, -0.81221408],
        [-0.56089297, 0.71832671, 0.41158938],
    ]
)


class ColorJitter(T.Augmentation):
    """Brightness, contrast and saturation in a random order, then PCA lighting noise.

    The first three blend the image with black, its mean gray and its gray. They are linear, so
    their product is applied in one pass.
    """

    def __init__(self, strength: float, lighting: float, clip: bool, hue: float = 0.0) -> None:
        """
        Args:
            strength: the weight of the image in each blend is within 1 ± this.
            lighting: the standard deviation of the shift along each principal component.
            clip: return uint8, instead of float32 values that may be outside [0, 255].
            hue: rotate colors about the gray axis by up to this fraction of a full turn.
        """
        self.hue = hue
        self.strength, self.lighting, self.clip = strength, lighting, clip

    def get_transform(self, image: np.ndarray) -> T.Transform:
        # Each is a [3, 4] matrix that takes (blue, green, red, 1).
        black, mean, gray = np.zeros((3, 3, 4))
        mean[:, 3] = _GRAY_WEIGHTS @ cv2.mean(image)[:3]
        gray[:, :3] = _GRAY_WEIGHTS
        matrix = np.eye(3, 4)
        for target in np.random.permutation([black, mean, gray]):
            weight = np.random.uniform(1 - self.strength, 1 + self.strength)
            matrix = weight * matrix + (1 - weight) * target
        if self.hue:
            angle = 2 * np.pi * np.random.uniform(-self.hue, self.hue)
            matrix = cv2.Rodrigues(np.full(3, angle / np.sqrt(3)))[0] @ matrix
        matrix[:, 3] += 255 * _EIGENVECTORS @ (_EIGENVALUES * np.random.normal(0, self.lighting, 3))
        dtype = np.uint8 if self.clip else np.float32
        return T.ColorTransform(
            lambda pixels: cv2.transform(pixels.astype(dtype, copy=False), matrix)
        )
