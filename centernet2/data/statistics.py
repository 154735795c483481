"""Statistics of a split's classes, object sizes and masks."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from centernet2.data.dataset import Annotation, Record, Split
from centernet2.data.intensity import IntensityRange, merge_intensity_ranges
from centernet2.errors import format_truncated_list
from centernet2.schemas.geometry import is_box_polygon

_MIN_BOXES_PER_CLASS = 10
# Below this, the polygons are strays in a dataset of boxes.
_MIN_MASK_FRACTION = 0.1


def compute_size_percentiles(split: Split) -> dict[str, list[float]]:
    """Return the 5th, 50th and 95th percentile of sqrt(box area), in pixels, by class name.

    Classes without objects in `split` are omitted.
    """
    objects = _get_objects(split)
    boxes = np.array([annotation["bbox"] for annotation in objects], float).reshape(-1, 4)
    labels = np.array([annotation["category_id"] for annotation in objects], int)
    sizes = np.sqrt(np.abs((boxes[:, 2:] - boxes[:, :2]).prod(1)))
    return {
        split.classes.names[label]: np.percentile(class_sizes, [5, 50, 95]).round(1).tolist()
        for label in np.unique(labels)
        if len(class_sizes := sizes[(labels == label) & np.isfinite(sizes)])
    }


def describe_rare_classes(split: Split, labeled_images: Sequence[Record] = ()) -> list[str]:
    """Return sentences that name the classes with few or no boxes in the training `split`.

    Classes that have `labeled_images` are not named.
    """
    counts = split.count_objects_per_class()
    for label in {label for record in labeled_images for label in record["pos_category_ids"]}:
        counts.pop(split.classes.names[label], None)
    spellings = Counter(name.casefold() for name in counts)
    names_by_heading = {
        "No training boxes, so never learned": [name for name in counts if not counts[name]],
        f"Fewer than {_MIN_BOXES_PER_CLASS} training boxes": [
            f"{name} ({count})"
            for name, count in counts.items()
            if 0 < count < _MIN_BOXES_PER_CLASS
        ],
        "Classes that differ only in case, which `--rename` can merge": [
            name for name in counts if spellings[name.casefold()] > 1
        ],
    }
    return [
        f"{text}: {format_truncated_list(names, 10)}."
        for text, names in names_by_heading.items()
        if names
    ]


def compute_intensity_range(split: Split) -> tuple[float, ...]:
    """Return the range of the images in `split` that have more than 8 bits, or () without any."""
    records = [record for record in split.records if "intensity_range" in record]
    # If most images were negatives, those with objects would be the outliers.
    records = [record for record in records if record["annotations"]] or records
    return merge_intensity_ranges(record["intensity_range"] for record in records)


def describe_intensity_range(split: Split, intensity_range: IntensityRange) -> list[str]:
    """Return sentences on `intensity_range`, and on the images of `split` that lie outside it."""
    if not intensity_range:
        return []
    low, high = intensity_range
    sentences = [f"Intensity range of the images with more than 8 bits: {low:g} to {high:g}."]
    if files := [
        record["file_name"]
        for record in split.records
        if (bounds := record.get("intensity_range")) and (bounds[1] < low or bounds[0] > high)
    ]:
        sentences.append(
            f"Images of '{split.name}' that are blank in that range (INPUT.INTENSITY_RANGE): "
            f"{format_truncated_list(files)}."
        )
    return sentences


def has_instance_masks(split: Split) -> bool:
    """Return whether enough objects have a mask to train on, unless all only outline boxes."""
    objects = _get_objects(split)
    masks = [annotation["segmentation"] for annotation in objects if "segmentation" in annotation]
    return len(masks) >= _MIN_MASK_FRACTION * len(objects) and not all(map(is_box_polygon, masks))


def describe_missing_masks(split: Split) -> list[str]:
    """Return a sentence if only some of the objects in `split` have a mask."""
    objects = _get_objects(split)
    count = sum("segmentation" not in annotation for annotation in objects)
    if not 0 < count < len(objects):
        return []
    consequence = "on the others" if has_instance_masks(split) else "only with MODEL.MASK_ON True"
    return [
        f"{count} of the {len(objects)} objects in '{split.name}' have no mask. Masks are trained "
        f"{consequence}."
    ]


def _get_objects(split: Split) -> list[Annotation]:
    return [
        annotation
        for record in split.records
        for annotation in record["annotations"]
        if not annotation["iscrowd"]
    ]
