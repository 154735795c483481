"""Write the synthetic long-tailed dataset, or subsample the annotations of a dataset to one."""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

from centernet2.data import Dataset, Split
from centernet2.data.load import load_splits
from centernet2.data.synthetic.long_tail import get_frequency_group, write_long_tail_dataset
from centernet2.errors import exit_on_error

MIN_IMAGES = 3


def sample_images_per_class(split: Split) -> dict[int, set[int]]:
    """Return the images that keep each class's annotations. Their number decays geometrically."""
    images_by_class = defaultdict(set)
    for index, record in enumerate(split.records):
        for item in record["annotations"]:
            images_by_class[item["category_id"]].add(index)
    labels = sorted(images_by_class, key=lambda label: (-len(images_by_class[label]), label))
    max_images, generator = len(images_by_class[labels[0]]), random.Random(0)
    sampled_images = {}
    for rank, label in enumerate(labels):
        count = round(max_images * (MIN_IMAGES / max_images) ** (rank / max(len(labels) - 1, 1)))
        sampled_images[label] = set(
            generator.sample(
                sorted(images_by_class[label]), min(count, len(images_by_class[label]))
            )
        )
    return sampled_images


def convert_to_lvis(split: Split, training_images: dict[int, set[int]], subsample: bool) -> dict:
    """Return `split` in LVIS format. A class whose annotations were removed is not a negative."""
    images, annotations = [], []
    for index, record in enumerate(split.records):
        present = {item["category_id"] for item in record["annotations"]}
        absent = [label + 1 for label in range(len(split.classes)) if label not in present]
        image = {"id": index + 1, "file_name": str(Path(record["file_name"]).resolve())}
        image |= {"width": record["width"], "height": record["height"]}
        # LVIS has no crowds or difficult objects, but can mark a class as non-exhaustive.
        ignored = [
            item for item in record["annotations"] if item["iscrowd"] or item.get("difficult")
        ]
        non_exhaustive = sorted({item["category_id"] + 1 for item in ignored})
        images.append(
            image | {"neg_category_ids": absent, "not_exhaustive_category_ids": non_exhaustive}
        )
        for item in (item for item in record["annotations"] if item not in ignored):
            if not subsample or index in training_images[item["category_id"]]:
                x1, y1, x2, y2 = item["bbox"]
                ids = {"id": len(annotations) + 1, "category_id": item["category_id"] + 1}
                box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
                annotations.append({"image_id": index + 1} | ids | box)
    counts = [len(training_images.get(label, ())) for label in range(len(split.classes))]
    categories = [
        {
            "id": category_id,
            "name": name,
            "image_count": count,
            "frequency": get_frequency_group(count),
        }
        for category_id, (name, count) in enumerate(
            zip(split.classes.names, counts, strict=True), 1
        )
    ]
    return {"images": images, "annotations": annotations, "categories": categories}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--source", help="a fully annotated dataset with a validation split")
    args = parser.parse_args()
    if any(args.output.glob("*")):
        parser.error(f"{args.output} is not empty")
    if args.source is None:
        write_long_tail_dataset(args.output)
        return
    splits = load_splits(args.source, Dataset.get_training_split_names)
    if len(splits) < 2:
        parser.error(f"{args.source} has no validation split")
    sampled_images = sample_images_per_class(splits[0])
    args.output.mkdir(parents=True, exist_ok=True)
    for name, split in zip(("train", "val"), splits, strict=True):
        content = convert_to_lvis(split, sampled_images, subsample=name == "train")
        (args.output / f"lvis_{name}.json").write_text(json.dumps(content))


if __name__ == "__main__":
    with exit_on_error():
        main()
