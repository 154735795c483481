"""Train with boxes for half of a dataset's classes, with and without image labels for the rest.

Every second class loses its training boxes. The images that contain such a class leave the
training set, and are copied to that class's directory. Validation keeps all its boxes.
"""

import argparse
import json
import shutil
import statistics
from pathlib import Path

from tabulate import tabulate

import centernet2
from centernet2.errors import exit_on_error

ANNOTATION_FILE = "_annotations.coco.json"


def write_datasets(source: str, output: Path) -> set[str]:
    """Write `boxes` and `image_labels` below `output`, and return the classes without boxes."""
    centernet2.convert(source, format="coco", output=output / "boxes")
    train_directory = output / "boxes/train"
    content = json.loads((train_directory / ANNOTATION_FILE).read_text())
    names = {category["id"]: category["name"] for category in content["categories"][1::2]}
    paths = {image["id"]: train_directory / image["file_name"] for image in content["images"]}
    moved_ids = set()
    for annotation in content["annotations"]:
        if name := names.get(annotation["category_id"]):
            (output / "image_labels" / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(paths[annotation["image_id"]], output / "image_labels" / name)
            moved_ids.add(annotation["image_id"])
    for image_id in moved_ids:
        paths[image_id].unlink()
    for key, id_key in (("images", "id"), ("annotations", "image_id")):
        content[key] = [entry for entry in content[key] if entry[id_key] not in moved_ids]
    (train_directory / ANNOTATION_FILE).write_text(json.dumps(content))
    return set(names.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a dataset with a validation split")
    parser.add_argument("--config", default="CenterNet2_S")
    parser.add_argument("--epochs", type=float, default=12)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("runs/image_labels"))
    parser.add_argument("opts", metavar="KEY VALUE", nargs="*", default=[])
    args = parser.parse_intermixed_args()
    boxless_names, rows = write_datasets(args.data, args.output), []
    for variant, directories in (("with", [args.output / "image_labels"]), ("without", [])):
        run = centernet2.train(
            args.output / "boxes",
            args.config,
            image_labels=directories,
            output=args.output / variant,
            epochs=args.epochs,
            # One evaluation, at the end, so that no checkpoint is selected on the reported split.
            opts=["SEED", args.seed, "TEST.EVALUATIONS", 1, *args.opts],
        )
        ap_by_class = {
            key.removeprefix("AP-"): value
            for key, value in run.scores["bbox"].items()
            if key.startswith("AP-") and value is not None
        }
        groups = (ap_by_class.keys() - boxless_names, ap_by_class.keys() & boxless_names)
        means = (statistics.mean(map(ap_by_class.get, names)) for names in groups)
        rows.append([variant, *means])
    headers = ["Image labels", "AP, classes with boxes", "AP, classes without"]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    with exit_on_error():
        main()
