"""A grid of images with their annotations, for spotting wrong boxes or orientations."""

from pathlib import Path

import torch
from detectron2.structures import Boxes, Instances
from PIL import Image

from centernet2.data import Split
from centernet2.data.dataset import Record
from centernet2.data.dataset_mapper import read_record_image
from centernet2.errors import ConfigError
from centernet2.utils.file_io import atomic_write
from centernet2.visualization.draw import draw_detections

_NUM_COLUMNS, _MAX_IMAGES, _CELL_SIZE = 3, 12, 640


def write_sample_grid(split: Split, records: list[Record], path: Path) -> None:
    """Draw up to 12 evenly spaced `records` of `split`, and save the grid to the image `path`."""
    if (file_format := Image.registered_extensions().get(path.suffix.lower())) not in Image.SAVE:
        raise ConfigError(f"{path} must end in an image suffix, such as .jpg or .png.")
    selected = records[:: max(len(records) // _MAX_IMAGES, 1)][:_MAX_IMAGES]
    visualizations = [_draw_ground_truth(record, split) for record in selected]
    height = max(visualization.height for visualization in visualizations)
    size = (
        _CELL_SIZE * min(len(visualizations), _NUM_COLUMNS),
        height * -(-len(visualizations) // _NUM_COLUMNS),
    )
    image_grid = Image.new("RGB", size, "white")
    for index, visualization in enumerate(visualizations):
        image_grid.paste(
            visualization, (index % _NUM_COLUMNS * _CELL_SIZE, index // _NUM_COLUMNS * height)
        )
    with atomic_write(path) as file:
        image_grid.save(file, file_format, quality=90)


def _draw_ground_truth(record: Record, split: Split) -> Image.Image:
    image, objects = read_record_image(record), record["annotations"]
    classes = [-1 if annotation["iscrowd"] else annotation["category_id"] for annotation in objects]
    instances = Instances(
        image.shape[:2],
        pred_boxes=Boxes(torch.tensor([annotation["bbox"] for annotation in objects])),
        pred_classes=torch.tensor(classes),
    )
    visualization = draw_detections(image, instances, [*split.classes.names, "ignored"])
    visualization.thumbnail((_CELL_SIZE, _CELL_SIZE))
    return visualization
