"""Registers the datasets that the official configs use and Detectron2 does not provide."""

import os
from pathlib import Path

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances

from centernet2.errors import DataError

_HOMEPAGES = {
    "coco_20": "https://cocodataset.org",
    "crowdhuman": "https://www.crowdhuman.org",
    "lvis": "https://www.lvisdataset.org",
    "nuimages": "https://www.nuscenes.org/nuimages",
    "objects365": "https://www.objects365.org",
    "voc_20": "http://host.robots.ox.ac.uk/pascal/VOC",
}
_NUIMAGES_CLASSES = [
    *("car", "truck", "trailer", "bus", "construction_vehicle"),
    *("bicycle", "motorcycle", "pedestrian", "traffic_cone", "barrier"),
]


def get_datasets_root() -> Path:
    """Return the directory of the built-in datasets, `$DETECTRON2_DATASETS`."""
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()


def build_missing_file_error(name: str, path: object) -> DataError:
    """Return the error for a built-in dataset `name` whose file `path` does not exist."""
    origin = next((f" from {url}" for key, url in _HOMEPAGES.items() if name.startswith(key)), "")
    return DataError(
        f"Dataset '{name}' requires {path}, which does not exist. Download the dataset{origin} to "
        "that location, or set DETECTRON2_DATASETS to the directory that contains it."
    )


def _register_dataset(name: str, images: str, annotations: str, **metadata: object) -> None:
    if name not in DatasetCatalog:
        root = get_datasets_root()
        register_coco_instances(name, metadata, str(root / annotations), str(root / images))


for _split in ("train", "val"):
    _register_dataset(
        f"objects365_{_split}",
        f"objects365/{_split}",
        f"objects365/annotations/objects365_{_split}.json",
        first_category_id=1,
        is_benchmark=True,
    )
    _register_dataset(
        f"nuimages_{_split}",
        "nuimages",
        f"nuimages/annotations/nuimages_v1.0-{_split}.json",
        thing_classes=_NUIMAGES_CLASSES,
        is_benchmark=True,
    )
_register_dataset(
    "coco_un_yolov4_55_0.5",
    "coco/unlabeled2017",
    "coco/annotations/yolov4_cocounlabeled_55_ann0.5.json",
    thing_classes=MetadataCatalog.get("coco_2017_train").thing_classes,
    is_benchmark=True,
)
