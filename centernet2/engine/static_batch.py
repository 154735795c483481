"""Packing a training batch into a few padded tensors, which a CUDA graph can take as inputs."""

from typing import Any

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F

from centernet2.data.batches import Batch
from centernet2.modeling.matching import IGNORED
from centernet2.modeling.preprocessing import compute_padded_shape
from centernet2.ops.host_sync import copy_to_device_async

_MIN_CAPACITY = 16


class BatchPacker:
    """Pads images as the model would, and objects and ignore regions to a fixed capacity.

    Capacities are powers of two and never shrink, so that a run has few distinct shapes.

    Args:
        padding_multiple: the model's `get_padding_multiple`.
    """

    def __init__(self, padding_multiple: int, device: torch.device) -> None:
        self._padding_multiple, self._device = padding_multiple, device
        self._capacities = {"instances": _MIN_CAPACITY, "ignore_regions": 0}

    def pack(self, batch: Batch) -> dict[str, Tensor]:
        """Tensors [N, ...] on the device. Fields other than boxes and tensors are dropped."""
        sizes = [item["image"].shape[1:] for item in batch]
        shape = len(batch), 3, *compute_padded_shape(sizes, self._padding_multiple)
        images = torch.empty(shape, dtype=batch[0]["image"].dtype, device=self._device)
        for target, item, (height, width) in zip(images, batch, sizes, strict=True):
            target[:, :height, :width].copy_(item["image"], non_blocking=True)
        regions = [item.get("ignore_regions", torch.zeros(0, 4)) for item in batch]
        tensors = {
            "image_size": torch.tensor(sizes),
            "ignore_regions": self._stack_padded(regions, "ignore_regions", 0),
        }
        for name, field in batch[0]["instances"].get_fields().items():
            if isinstance(field, Boxes | Tensor):
                columns = [item["instances"].get(name) for item in batch]
                columns = [getattr(column, "tensor", column) for column in columns]
                fill_value = IGNORED if name == "gt_classes" else 0
                tensors[name] = self._stack_padded(columns, "instances", fill_value)
        return {"image": images} | {
            name: copy_to_device_async(item, self._device) for name, item in tensors.items()
        }

    def _stack_padded(self, columns: list[Tensor], group: str, fill_value: int) -> Tensor:
        while self._capacities[group] < max(map(len, columns)):
            self._capacities[group] = max(2 * self._capacities[group], _MIN_CAPACITY)
        trailing = (0, 0) * (columns[0].dim() - 1)
        return torch.stack(
            [
                F.pad(
                    column, (*trailing, 0, self._capacities[group] - len(column)), value=fill_value
                )
                for column in columns
            ]
        )


def unpack_batch(tensors: dict[str, Tensor]) -> Batch:
    """Model inputs that are views of `BatchPacker.pack`'s tensors. They need static shape mode."""
    batch = []
    for rows in zip(*tensors.values(), strict=True):
        fields = dict(zip(tensors, rows, strict=True))
        item: dict[str, Any] = {
            name: fields.pop(name) for name in ("image", "image_size", "ignore_regions")
        }
        instances = Instances(item["image_size"])
        for name, column in fields.items():
            instances.set(name, Boxes(column) if name.endswith("boxes") else column)
        batch.append(item | {"instances": instances})
    return batch
