"""The ground truth of I images and K classes, as arrays."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
from hotcoco import mask as mask_utils

from centernet2.classes import Classes, get_category_name
from centernet2.errors import DataError
from centernet2.evaluation.box_arrays import BoxArrays, Id, Segmentation, compress_mask
from centernet2.evaluation.limits import COCO_LIMITS, LVIS_LIMITS, DetectionLimits
from centernet2.schemas.box_format import describe_wrong_box_format
from centernet2.schemas.coco import Annotation, AnnotationFile, Category, Image, load_coco_file
from centernet2.schemas.geometry import convert_xywh_to_xyxy
from centernet2.utils.logging import logger


class IdToIndex(dict[Id, int]):
    """Maps ids to list indices. 7 and "7" are the same id, since some tools mix the two."""

    def __init__(self, ids: Sequence[Id], id_type: str) -> None:
        super().__init__((key, index) for index, key in enumerate(ids))
        self._index_by_string = {str(key): index for key, index in self.items()}
        self._id_type = id_type
        if len(self._index_by_string) < len(ids):
            duplicate = next(
                key for index, key in enumerate(ids) if self._index_by_string[str(key)] != index
            )
            raise ValueError(f"the {id_type} id {duplicate!r} is listed twice")

    def __missing__(self, key: Id) -> int:
        if str(key) not in self._index_by_string:
            raise ValueError(f"the {self._id_type} id {key!r} is not in the annotations")
        return self._index_by_string[str(key)]

    def get_indices(self, ids: Sequence[Id]) -> np.ndarray:
        """Return the int32 index of each of `ids`. An unknown id raises `ValueError`."""
        return np.fromiter(map(self.__getitem__, ids), np.int32, len(ids))


class GroundTruth:
    """Annotations as arrays, and the evaluation protocol that applies to them.

    Args:
        content: the parsed annotation file.
        name: identifies the source in messages.
        is_voc: also compute Pascal VOC's mAP.
        is_crowd: use CrowdHuman's protocol. Any head box also enables it.

    Attributes:
        image_ids: I ids in ascending order, which defines the image indices.
        objects: all annotations, in file order.
        sizes: [I, 2], (height, width); 0 if unknown.
        frequencies: [K], LVIS's "r", "c" or "f", or None.
        is_evaluated: boolean [I, K]; detections elsewhere are dropped.
        not_exhaustive: boolean [I, K]; unmatched detections there are not false positives.
        is_lvis: whether the file has all the fields of LVIS's protocol.
        is_benchmark: whether it is a standard dataset, whose detection limit is fixed.
    """

    def __init__(
        self, content: AnnotationFile, name: str, is_voc: bool = False, is_crowd: bool = False
    ) -> None:
        self.name, self.is_voc = name, is_voc
        self.is_crowd = is_crowd or any(anno.head_bbox for anno in content.annotations)
        # Tied scores are ranked by image id.
        images = sorted(content.images, key=lambda image: (isinstance(image.id, str), image.id))
        self.image_ids = [image.id for image in images]
        categories = list({category.id: category for category in content.categories}.values())
        self.classes = Classes(
            tuple(map(_get_name_or_id, categories)),
            tuple(category.id for category in categories),
        )
        self.frequencies = np.array(
            [
                category.frequency if category.frequency in ("r", "c", "f") else None
                for category in categories
            ],
            dtype=object,
        )
        sizes = [(image.height or 0, image.width or 0) for image in images]
        self.sizes = np.array(sizes, int).reshape(-1, 2)
        self.is_lvis = all(self.frequencies) and all(
            image.neg_category_ids is not None for image in images
        )
        self.is_benchmark = all(image.coco_url for image in images)
        self._annotations = content.annotations
        try:
            self.image_index = IdToIndex(self.image_ids, "image")
            self.class_index = IdToIndex(self.classes.ids, "category")
            self.objects = self._build_objects()
            self.is_evaluated, self.not_exhaustive = self._build_federated_masks(images)
        except ValueError as error:
            raise DataError(f"{name}: {error}.") from None

    @property
    def limits(self) -> DetectionLimits:
        """The benchmark's limits. Other datasets get COCO's, raised for dense images."""
        if self.is_lvis:
            return LVIS_LIMITS
        max_objects = (
            0 if self.is_benchmark else int(np.bincount(self.objects.images, minlength=1).max())
        )
        return DetectionLimits(
            per_image_and_class=max(COCO_LIMITS.per_image_and_class or 0, 2 * max_objects)
        )

    @cached_property
    def mask_objects(self) -> BoxArrays | None:
        """`objects` with their masks, or None if no object has one.

        An object without a mask is an ignore region in the shape of its box, so that its detection
        is neither a true nor a false positive.
        """
        decoder, objects = msgspec.json.Decoder(Segmentation), self.objects
        masks, is_missing = np.empty(len(objects), dtype=object), np.zeros(len(objects), bool)
        sizes = self.sizes[objects.images].tolist()
        for index, size in enumerate(sizes):
            try:
                if not (mask := decoder.decode(self._annotations[index].segmentation)):
                    is_missing[index] = True
                    continue
                masks[index] = compress_mask(mask, size)
                mask_utils.area({"size": size, "counts": masks[index]})  # Raises if it is corrupt.
            except (msgspec.DecodeError, ValueError) as error:
                raise DataError(
                    f"{self.name}: the mask of annotations[{index}]: {error}."
                ) from None
        is_ignored = is_missing | np.asarray(objects.iscrowd)
        if is_missing.any() and is_ignored.all():
            return None
        for index in np.flatnonzero(is_missing).tolist():
            corners = np.reshape(convert_xywh_to_xyxy(objects.boxes[index]), (2, 2))
            (x1, y1), (x2, y2) = corners.clip(0, sizes[index][::-1]).tolist()
            box = [x1, y1, x2 - x1, y2 - y1]
            masks[index] = mask_utils.fr_bbox(box, *sizes[index])["counts"].decode()
        if count := np.count_nonzero(is_ignored != objects.iscrowd):
            logger.warning(
                f"Mask metrics ignore the objects of {self.name} without a mask: {count}."
            )
        return replace(objects, masks=masks, iscrowd=is_ignored)

    @cached_property
    def heads(self) -> BoxArrays:
        """The head boxes. For an unlabeled head, the body box is an ignore region."""
        annotations = self._annotations
        if any(len(anno.head_bbox or ()) not in (0, 4) for anno in annotations):
            raise DataError(f"{self.name}: a `head_bbox` is not four numbers.")
        boxes = np.array([anno.head_bbox or anno.bbox for anno in annotations], float)
        is_ignored = [
            bool(anno.iscrowd or anno.head_ignore or not anno.head_bbox) for anno in annotations
        ]
        return replace(self.objects, boxes=boxes.reshape(-1, 4), iscrowd=np.array(is_ignored, bool))

    def _build_objects(self) -> BoxArrays:
        annotations = self._annotations
        boxes = np.array([anno.bbox for anno in annotations], float).reshape(-1, 4)
        areas = np.array([anno.area or 0 for anno in annotations], float)
        return BoxArrays(
            self.image_index.get_indices([anno.image_id for anno in annotations]),
            self.class_index.get_indices([anno.category_id for anno in annotations]),
            boxes,
            np.where(areas > 0, areas, boxes[:, 2] * boxes[:, 3]),
            iscrowd=np.array(
                [bool(anno.iscrowd or anno.is_difficult) for anno in annotations], bool
            ),
        )

    def _build_federated_masks(self, images: list[Image]) -> tuple[np.ndarray, np.ndarray]:
        is_evaluated, not_exhaustive = np.zeros((2, len(images), len(self.classes)), bool)
        is_evaluated[self.objects.images, self.objects.labels] = True
        for index, image in enumerate(images):
            negative, not_exhaustive_ids = image.neg_category_ids, image.not_exhaustive_category_ids
            labels = ... if negative is None else self.class_index.get_indices(negative)
            is_evaluated[index, labels] = True
            if not_exhaustive_ids:
                not_exhaustive[index, self.class_index.get_indices(not_exhaustive_ids)] = True
        return is_evaluated, not_exhaustive


def _get_name_or_id(category: Category) -> str:
    """Evaluation does not require names, so an unnamed category uses its id."""
    has_name = str(category.name).strip()
    return get_category_name(msgspec.structs.asdict(category)) if has_name else str(category.id)


def load_ground_truth(path: Path, is_benchmark: bool = False) -> GroundTruth:
    """Load the COCO or LVIS annotation file at `path`. An invalid one raises `DataError`.

    Args:
        path: the file.
        is_benchmark: it is a standard dataset, which is evaluated as it was published, duplicates
            included. COCO's and LVIS's files are recognized without this.
    """
    content = load_coco_file(path)
    ground_truth = GroundTruth(content, str(path))
    ground_truth.is_benchmark |= is_benchmark
    if ground_truth.is_benchmark or ground_truth.is_lvis:
        return ground_truth
    _validate_boxes(ground_truth, content.annotations)
    unique = _remove_duplicates(ground_truth.objects, content.annotations)
    if count := len(content.annotations) - len(unique):
        logger.warning(f"Skipped the duplicate annotations in {path}: {count}.")
        return GroundTruth(msgspec.structs.replace(content, annotations=unique), str(path))
    return ground_truth


def _validate_boxes(ground_truth: GroundTruth, annotations: list[Annotation]) -> None:
    objects, sizes = ground_truth.objects, ground_truth.sizes
    for index in np.flatnonzero((objects.boxes[:, 2:] < 0).any(1)):
        raise DataError(f"{ground_truth.name}: annotations[{index}]: `bbox` has a negative size.")
    if description := describe_wrong_box_format(
        lambda: (
            (convert_xywh_to_xyxy(box), entry.area, sizes[image, 1], sizes[image, 0])
            for box, entry, image in zip(objects.boxes, annotations, objects.images, strict=True)
        )
    ):
        raise DataError(f"The boxes of {ground_truth.name} {description}.")


def _remove_duplicates(objects: BoxArrays, annotations: list[Annotation]) -> list[Annotation]:
    """Keep one of the annotations with equal class and box, unless their masks or heads differ."""
    rows = np.column_stack(
        [objects.images, objects.labels, objects.boxes, np.asarray(objects.iscrowd)]
    )
    _, groups, counts = np.unique(rows, axis=0, return_inverse=True, return_counts=True)
    keep = np.ones(len(annotations), bool)
    candidates: dict[tuple[object, ...], list[Annotation]] = {}
    for index in np.flatnonzero(counts[groups] > 1):
        entry = annotations[index]
        mask = msgspec.json.decode(entry.segmentation)
        for other in (others := candidates.setdefault((groups[index], entry.head_bbox), [])):
            if not (other_mask := msgspec.json.decode(other.segmentation)):
                other.segmentation = entry.segmentation
            if not mask or not other_mask or mask == other_mask:
                keep[index] = False
                break
        else:
            others.append(entry)
    return list(itertools.compress(annotations, keep))
