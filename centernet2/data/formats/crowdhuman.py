"""CrowdHuman's `.odgt` files: a single file, or a directory with one per split."""

from pathlib import Path

from centernet2.data.builtin import build_missing_file_error, get_datasets_root
from centernet2.data.dataset import Annotation, Dataset
from centernet2.data.formats.builder import DatasetBuilder, build_box
from centernet2.data.formats.layout import assign_splits
from centernet2.data.formats.search import FileIndex, get_suffix
from centernet2.data.image_io import IMAGE_SUFFIXES
from centernet2.schemas import odgt
from centernet2.schemas.geometry import convert_xywh_to_xyxy

BUILTIN_FILES = {
    "crowdhuman_train": "annotation_train.odgt",
    "crowdhuman_val": "annotation_val.odgt",
}


def get_builtin_file(name: str) -> Path:
    """Return the annotation file for a key of `BUILTIN_FILES`. Raises DataError if it is absent."""
    if not (path := get_datasets_root() / "crowdhuman" / BUILTIN_FILES[name]).is_file():
        raise build_missing_file_error(name, path)
    return path


def read_crowdhuman(index: FileIndex) -> Dataset | None:
    """Parse the `.odgt` files in `index`, one per split. Return None if there are none."""
    candidates = [file for file in index.find_files(".odgt") if file.name != odgt.RESULTS_NAME]
    if not (files := assign_splits(candidates, index.root)):
        return None
    builder = DatasetBuilder(index)
    for name, file in files.items():
        _read_split(builder, name, file)
    dataset = builder.build_with_ids({name: {odgt.PERSON: odgt.PERSON_ID} for name in files})
    for name, split in dataset.splits.items():
        split.benchmark, split.is_crowdhuman, split.is_published = files[name], True, True
    return dataset


def _read_split(builder: DatasetBuilder, split: str, file: Path) -> None:
    builder.annotation_files.add(file)
    lines = odgt.read_lines(file, odgt.GroundTruthLine)
    ids = [str(line.ID) for line in lines]
    paths = builder.index.locate_listed_images(file, [split, f"CrowdHuman_{split}"], ids)
    seen_ids = set()
    for line, image_id, path in zip(lines, ids, paths, strict=True):
        if image_id in seen_ids:
            builder.add_error(file, f"the ID {image_id} is listed twice", split)
        seen_ids.add(image_id)
        for tag in sorted({entry.tag for entry in line.gtboxes} - {odgt.PERSON, "mask"}):
            builder.add_warning(file, f"{image_id}: the tag {tag!r} marks an ignore region", split)
        is_missing = get_suffix(path) not in IMAGE_SUFFIXES and not Path(path).exists()
        fields = {"annotations": list(map(_convert_entry, line.gtboxes))}
        builder.add_record(split, f"{path}.jpg" if is_missing else path, line.ID, fields)


def _convert_entry(entry: odgt.GroundTruthBox) -> Annotation:
    annotation = build_box(odgt.PERSON, convert_xywh_to_xyxy(entry.fbox), entry.is_ignored)
    annotation["visible_box"] = convert_xywh_to_xyxy(entry.get_body_box(visible=True))
    if entry.hbox:
        annotation["head_box"] = convert_xywh_to_xyxy(entry.hbox)
        annotation["head_ignored"] = entry.head_is_ignored
    return annotation
