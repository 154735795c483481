"""The detection limits of the LVIS challenges, and validation of a submission file."""

from pathlib import Path

import numpy as np
from hotcoco import mask as mask_utils

from centernet2.errors import DataError
from centernet2.evaluation.box_arrays import RleMask, Segmentation, compress_mask
from centernet2.evaluation.ground_truth import GroundTruth
from centernet2.evaluation.limits import FIXED_LIMITS, LVIS_LIMITS, DetectionLimits
from centernet2.evaluation.results import CocoResult, decode_boxes_and_masks, read_entries

LIMITS_BY_YEAR = {2020: LVIS_LIMITS, 2021: FIXED_LIMITS}


def validate_submission(path: Path, ground_truth: GroundTruth, limits: DetectionLimits) -> int:
    """Validate the ids, scores, boxes and masks in `path`, and return its number of detections.

    Raises:
        DataError: an entry is invalid for `ground_truth`, or the file exceeds `limits`.
    """
    per_image = np.zeros(len(ground_truth.sizes), int)
    per_class = np.zeros(len(ground_truth.classes), int)
    try:
        for entries in read_entries(path):
            images = ground_truth.image_index.get_indices([entry.image_id for entry in entries])
            labels = ground_truth.class_index.get_indices([entry.category_id for entry in entries])
            np.add.at(per_image, images, 1)
            np.add.at(per_class, labels, 1)
            sizes = ground_truth.sizes[images].tolist()
            for entry, box, mask, size in zip(
                entries, *decode_boxes_and_masks(entries), sizes, strict=True
            ):
                _validate_entry(entry, box, mask, size)
        for group, counts, max_detections in (
            ("an image", per_image, limits.per_image),
            ("a class", per_class, limits.per_class),
        ):
            if max_detections is not None and counts.max() > max_detections:
                raise ValueError(
                    f"{group} has {counts.max():,} detections; the limit is {max_detections:,}"
                )
        if not per_image.any():
            raise ValueError("it has no detections")
    except ValueError as error:
        raise DataError(f"The submission for {ground_truth.name} is not valid: {error}.") from None
    return int(per_image.sum())


def _validate_entry(
    entry: CocoResult, box: tuple[float, ...] | None, mask: Segmentation, size: list[int]
) -> None:
    if not 0 <= entry.score <= 1:
        raise ValueError(f"image {entry.image_id} has the score {entry.score}")
    if mask is None:
        if len(box or ()) != 4:
            raise ValueError(f"a detection in image {entry.image_id} has no box and no mask")
    elif isinstance(mask, RleMask) and isinstance(mask.counts, str):
        # Raises for the wrong size, and for a string that does not decode.
        mask_utils.area({"size": size, "counts": compress_mask(mask, size)})
    else:
        raise ValueError(f"a mask in image {entry.image_id} is not compressed RLE")
