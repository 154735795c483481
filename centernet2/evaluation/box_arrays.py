"""Ground-truth objects and detections as a structure of NumPy arrays."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from hotcoco import mask as mask_utils

from centernet2.schemas.geometry import parse_segmentation, select_valid_polygons

Id = int | float | str
Rle = dict[str, Any]


class RleMask(msgspec.Struct, gc=False):
    """A mask in COCO's run-length encoding, compressed (a string) or not (a list)."""

    size: tuple[int, int]
    counts: str | list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]


Polygons = list[list[float | list[float]] | float]
"""Lists of x, y, x, y, ...; some tools write [x, y] pairs, or omit the outer list."""

Segmentation = RleMask | Polygons | None


@dataclass
class BoxArrays:
    """D ground-truth objects or detections. Indexing selects along D.

    Attributes:
        images, labels: [D], indices into the ground truth's lists of images and classes.
        boxes: [D, 4], (x, y, width, height) in pixels.
        areas: [D], in pixels. They determine the small, medium and large ranges.
        scores: [D], for detections.
        iscrowd: boolean [D], for ground truth.
        masks: object array [D] of compressed RLE strings.
        head_boxes: [D, 4], (x, y, width, height), for head-body detections.
    """

    images: np.ndarray
    labels: np.ndarray
    boxes: np.ndarray
    areas: np.ndarray
    scores: np.ndarray | None = None
    iscrowd: np.ndarray | None = None
    masks: np.ndarray | None = None
    head_boxes: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: np.ndarray) -> "BoxArrays":
        fields = {name: array for name, array in vars(self).items() if array is not None}
        return BoxArrays(**{name: array[index] for name, array in fields.items()})

    def get_rles(self, sizes: np.ndarray) -> list[Rle]:
        """Return the masks as COCO RLE dicts, given the (height, width) `sizes` of all images."""
        assert self.masks is not None
        pairs = zip(sizes[self.images].tolist(), self.masks, strict=True)
        return [{"size": size, "counts": counts} for size, counts in pairs]


def compress_mask(mask: RleMask | Polygons, size: list[int]) -> str:
    """Return `mask` as a compressed RLE string, for an image of `size` (height, width).

    Raises:
        ValueError: `size` is unknown, or differs from that of an RLE `mask`; a polygon is invalid.
    """
    if min(size) <= 0:
        raise ValueError("a mask needs its image's `width` and `height`")
    if not isinstance(mask, RleMask):
        polygons: Any = parse_segmentation(mask) or []
        try:
            polygons = select_valid_polygons(polygons, size)
        except ValueError as error:
            raise ValueError(f"a polygon {error}") from None
        get_rles = [mask_utils.fr_poly(polygon, *size) for polygon in polygons]
        return mask_utils.merge(get_rles or [mask_utils.fr_bbox([0] * 4, *size)])["counts"].decode()
    if list(mask.size) != size:
        raise ValueError(f"a mask's size is {list(mask.size)}, but its image's is {size}")
    if isinstance(mask.counts, str):
        return mask.counts
    return mask_utils.rle_to_string({"size": size, "counts": mask.counts})
