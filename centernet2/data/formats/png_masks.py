"""PNG instance masks, as in Penn-Fudan: one file per image, in which each value is one object."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import scipy  # It imports its slow submodules on first use.
from PIL import Image

from centernet2.data.dataset import Annotation, Dataset
from centernet2.data.formats.builder import DatasetBuilder, build_bitmask
from centernet2.data.formats.layout import select_dataset_files
from centernet2.data.formats.search import FileIndex
from centernet2.data.image_io import open_image
from centernet2.utils.logging import progress_bar

_CLASS_NAME = "object"
_MASK_SUFFIX_PATTERN = re.compile(r"[_.-]mask$", re.IGNORECASE)
_MASK_DIRECTORY_PATTERN = re.compile(r"masks?$", re.IGNORECASE)
_LABEL_MAP_PATTERN = re.compile(r"\b(label_?map|label_colou?rs|class_dict)\.(csv|txt|json)$")
_VOID_INDEX = 255
# Interpolation creates values that occur only in a few pixels, scattered along the edges.
_MIN_BOX_COVERAGE = 0.1
_MIN_INTERPOLATED_VALUES = 10
# Occlusion also disconnects objects, so a few disconnected values are no evidence.
_MIN_DISCONNECTED_COUNT = 4
_NEIGHBORHOOD = np.ones((3, 3), bool)


@dataclass
class _ParsedMask:
    """Both readings of a mask file. Which one applies depends on the whole dataset.

    Attributes:
        instances: one annotation per value.
        components: one annotation per connected component, if there is only one value.
        disconnected_count: the number of values with several connected components.
    """

    height: int
    width: int
    instances: list[Annotation] = field(default_factory=list)
    components: list[Annotation] = field(default_factory=list)
    disconnected_count: int = 0


def read_png_masks(index: FileIndex) -> Dataset | None:
    """Parse the masks in the directory of `index`. Return None if no mask has an image."""
    if not index.is_directory:
        return None
    masks = [file for file in index.find_files(".png") if _is_mask_file(file, index.root)]
    masks = select_dataset_files(masks, index.root, per_image=True)
    index.hide_images(set(map(str, masks)))
    stems = [_MASK_SUFFIX_PATTERN.sub("", file.stem) for file in masks]
    images = index.locate_paired_images(
        [(file.with_name(f"{stem}.png"), "") for file, stem in zip(masks, stems, strict=True)]
    )
    if not any(images):
        return None
    builder = DatasetBuilder(index)
    parsed_masks = {}
    for file, image in progress_bar(list(zip(masks, images, strict=True)), "Reading masks"):
        split = builder.infer_split(file)
        builder.annotation_files.add(file)
        builder.records.setdefault(split, [])
        try:
            if image is None:
                raise ValueError("its image is missing")
            parsed_masks[split, image] = _parse_mask(file)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            builder.add_error(file, f"not a valid instance mask: {error}", split)
    is_binary = all(len(mask.instances) <= 1 for mask in parsed_masks.values())
    for (split, image), mask in parsed_masks.items():
        annotations = mask.components if is_binary else mask.instances
        fields = {"annotations": annotations, "height": mask.height, "width": mask.width}
        builder.add_record(split, image, os.path.relpath(image, index.root), fields)
    if is_binary:
        builder.notes.append("The masks are binary, so each connected component is one object.")
    elif label_map := next(filter(_LABEL_MAP_PATTERN.search, index.files), None):
        message = "it maps mask values to classes, as in semantic segmentation"
        builder.add_error(label_map, f"{message}; each object needs its own value")
    elif _appear_semantic(list(parsed_masks.values())):
        message = "most mask values cover several separate regions, as in semantic segmentation"
        builder.add_error(index.source, f"{message}; each object needs its own value")
    builder.add_unannotated_images(index.images)
    return builder.build([_CLASS_NAME])


def _is_mask_file(file: Path, root: Path) -> bool:
    directories = file.parent.relative_to(root).parts
    return bool(_MASK_SUFFIX_PATTERN.search(file.stem)) or any(
        map(_MASK_DIRECTORY_PATTERN.search, directories)
    )


def _appear_semantic(masks: list[_ParsedMask]) -> bool:
    count = sum(mask.disconnected_count for mask in masks)
    instance_count = sum(len(mask.instances) for mask in masks)
    return count >= _MIN_DISCONNECTED_COUNT and count > instance_count / 2


def _read_instance_ids(file: Path) -> np.ndarray:
    """Return [H, W], with 0 for the background and 1 to N for the other values."""
    with open_image(file) as image:
        if image.mode in ("RGB", "RGBA", "LA"):
            pixels = np.asarray(image.convert("RGBA")).astype(np.int32)
            values = (pixels[..., :3] @ [2**16, 2**8, 1]) * (pixels[..., 3] > 0)
        else:
            values = np.asarray(image).astype(np.int32)
        object_values = np.setdiff1d(values, [0])
        # Pascal VOC's palette masks outline each object with this index.
        if image.mode == "P" and 1 < len(object_values) < _VOID_INDEX:
            values[values == _VOID_INDEX] = 0
            object_values = np.setdiff1d(object_values, [_VOID_INDEX])
    return np.searchsorted(object_values, values, side="right")


def _iterate_windows(ids: np.ndarray) -> Iterator[tuple[np.ndarray, int, int]]:
    """Yield each id's boolean mask within its box, and the box's x and y."""
    for object_id, (rows, columns) in enumerate(scipy.ndimage.find_objects(ids), 1):
        yield ids[rows, columns] == object_id, columns.start, rows.start


def _parse_mask(file: Path) -> _ParsedMask:
    instance_ids = _read_instance_ids(file)
    mask = _ParsedMask(instance_ids.shape[0], instance_ids.shape[1])
    coverages = []
    for bitmask, x, y in _iterate_windows(instance_ids):
        mask.instances.append(build_bitmask(_CLASS_NAME, bitmask, x, y))
        mask.disconnected_count += scipy.ndimage.label(bitmask, _NEIGHBORHOOD)[1] > 1
        coverages.append(bitmask.mean() if bitmask.sum() > 2 else 0)
    if len(coverages) >= _MIN_INTERPOLATED_VALUES and np.median(coverages) < _MIN_BOX_COVERAGE:
        raise ValueError(
            f"most of its {len(coverages)} values are scattered pixels, as after anti-aliasing, "
            "interpolation or lossy compression"
        )
    if len(mask.instances) == 1:
        windows = _iterate_windows(scipy.ndimage.label(instance_ids, _NEIGHBORHOOD)[0])
        mask.components = [build_bitmask(_CLASS_NAME, *window) for window in windows]
    return mask
