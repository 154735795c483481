"""`LazyMasks`: the boolean tensor `pred_masks` [D, H, W], pasted on demand."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from centernet2.ops.masks import Window, paste_windows

# Up to this many bytes, reading one mask pastes them all, so that it is a writable view.
_MAX_VIEWABLE_BYTES = 2**28


class LazyMasks(Tensor):
    """A boolean tensor [D, H, W] that stores each mask as probabilities within its box.

    Selecting rows, `torch.cat`, copying and pickling keep that form. `masks[index]`, iteration,
    `sum((1, 2))` and `any(0)` need the memory of one image. Any other operation pastes all masks,
    once, and the tensor is an ordinary one from then on.

    Args:
        probabilities: [D, M, M], each spanning its box.
        boxes: [D, 4], (x1, y1, x2, y2), non-empty and inside the image.
        image_size: (height, width).
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, probabilities: Tensor, boxes: Tensor, image_size: tuple[int, int]
    ) -> "LazyMasks":
        shape = len(boxes), *image_size
        return Tensor._make_wrapper_subclass(cls, shape, dtype=torch.bool, device=boxes.device)

    def __init__(self, probabilities: Tensor, boxes: Tensor, image_size: tuple[int, int]) -> None:
        # `Boxes.scale` and `Boxes.clip` would change the boxes in place.
        self._probabilities, self._boxes = probabilities, boxes.clone()
        self._image_size = image_size
        self._dense: Tensor | None = None

    @property
    def is_pasted(self) -> bool:
        """Whether the masks take D * H * W bytes."""
        return self._dense is not None

    def paste(self) -> Tensor:
        """Return the ordinary tensor that holds the masks from now on."""
        if self._dense is None:
            # Unlike `torch.zeros`, this commits only the memory pages that are written.
            masks = np.zeros(self.shape, bool)
            for mask, (window, pixels) in zip(masks, self.iterate_windows(), strict=True):
                mask[window] = pixels
            with torch.inference_mode(self.is_inference()):
                self._dense = torch.from_numpy(masks)
        return self._dense

    def iterate_windows(self) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield per mask the (rows, columns) slices that contain it, and its pixels there."""
        if self._dense is not None:
            return iterate_dense_windows(self._dense)
        return paste_windows(self._probabilities, self._boxes, self._image_size)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator is torch.ops.aten.cat.default and _can_concatenate(*args):
            probabilities = torch.cat([masks._probabilities for masks in args[0]])
            boxes = torch.cat([masks._boxes for masks in args[0]])
            return cls(probabilities, boxes, args[0][0]._image_size)
        args, kwargs = tree_map_only(cls, cls.paste, (args, kwargs or {}))
        return operator(*args, **kwargs)

    def __getitem__(self, index: Any) -> Tensor:
        first, *others = index if isinstance(index, tuple) and index else (index,)
        if self.is_pasted or first is None or first is Ellipsis or isinstance(first, bool):
            return self.paste()[index]
        # Tensors and arrays of several dimensions index pixels too.
        if getattr(first, "ndim", 0) <= 1:
            rows = torch.arange(len(self))[first]
            if rows.dim() == 1 and not others:
                return LazyMasks(self._probabilities[rows], self._boxes[rows], self._image_size)
            if rows.dim() == 0 and self.numel() > _MAX_VIEWABLE_BYTES:
                return self[rows[None]].paste()[(0, *others)]  # type: ignore[attr-defined]
        return self.paste()[index]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def sum(self, *args: Any, **kwargs: Any) -> Tensor:
        """As `Tensor.sum`. The total and the area of each mask are computed without pasting."""
        dimensions = _get_reduced_dimensions(args, kwargs)
        if self.is_pasted or dimensions not in ({1, 2}, {0, 1, 2}):
            return self.paste().sum(*args, **kwargs)
        counts = [np.count_nonzero(pixels) for _, pixels in self.iterate_windows()]
        areas = torch.tensor(counts, dtype=torch.int64)
        return areas.sum() if 0 in dimensions else areas

    def any(self, *args: Any, **kwargs: Any) -> Tensor:
        """As `Tensor.any`. The union of the masks is computed without pasting them."""
        if self.is_pasted or _get_reduced_dimensions(args, kwargs) != {0}:
            return self.paste().any(*args, **kwargs)
        union = np.zeros(self._image_size, bool)
        for window, pixels in self.iterate_windows():
            union[window] |= pixels
        return torch.from_numpy(union)

    # The following methods access the storage without going through `__torch_dispatch__`.

    def numpy(self, *, force: bool = False) -> np.ndarray:
        return self.paste().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self.paste().tolist()

    def data_ptr(self) -> int:
        return self.paste().data_ptr()

    def __dlpack__(self, **kwargs: Any) -> Any:  # type: ignore[override]
        return self.paste().__dlpack__(**kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._dense is not None:
            return self._dense.__reduce_ex__(protocol)
        return LazyMasks, (self._probabilities, self._boxes, self._image_size)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone() if self.is_pasted else self[:]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyMasks(shape={tuple(self.shape)}, dtype={self.dtype})"


def iterate_dense_windows(masks: Tensor) -> Iterator[tuple[Window, np.ndarray]]:
    """`LazyMasks.iterate_windows` for an ordinary boolean tensor [D, H, W] on the CPU."""
    for mask in masks.numpy():
        extents = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
        rows, columns = (
            slice(int(extent[0]), int(extent[-1]) + 1) if len(extent) else slice(0, 0)
            for extent in extents
        )
        yield (rows, columns), np.asfortranarray(mask[rows, columns], bool)


def iterate_mask_windows(instances: Any) -> Iterator[tuple[Window, np.ndarray]] | None:
    """`LazyMasks.iterate_windows` for the `box_masks` or `pred_masks` of `instances`, if any."""
    if instances.has("box_masks"):
        return paste_windows(instances.box_masks, instances.pred_boxes.tensor, instances.image_size)
    if not instances.has("pred_masks"):
        return None
    masks = instances.pred_masks
    return masks.iterate_windows() if isinstance(masks, LazyMasks) else iterate_dense_windows(masks)


def _can_concatenate(tensors: list[Tensor], dim: int = 0) -> bool:
    sizes = {
        (masks._image_size, masks._probabilities.shape[1:], masks._probabilities.dtype)
        if isinstance(masks, LazyMasks) and not masks.is_pasted
        else None
        for masks in tensors
    }
    return dim == 0 and len(sizes) == 1 and None not in sizes


def _get_reduced_dimensions(args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[int] | None:
    """Return the dimensions that a reduction removes, or None if it has further arguments."""
    if not args and not kwargs:
        return {0, 1, 2}
    if len(args) + len(kwargs) > 1 or not kwargs.keys() <= {"dim", "axis"}:
        return None
    (dim,) = *args, *kwargs.values()
    dimensions = dim if isinstance(dim, tuple | list) else [dim]
    if not all(isinstance(index, int) and -3 <= index < 3 for index in dimensions):
        return None
    return {index % 3 for index in dimensions}
