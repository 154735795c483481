"""Filtering and top-k selection with output shapes that can be independent of the data.

By default, rows that fail a filter are removed, which saves work. Export, `torch.compile` and CUDA
graphs need static shapes, so under `modes.use_static_shapes` such a row becomes padding: its score
is `PADDING_SCORE`, its other columns are undefined, and every later step propagates that score.

An export also runs under `modes.use_dynamic_rows`. The expensive per-RoI layers then compute only
the valid rows, and restore the static shape, which Detectron2's `Instances` need for tracing.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.nn import functional as F

from centernet2.ops.modes import get_mode, is_static_shape_mode, override_mode

PADDING_SCORE = -math.inf


def filter_by_mask(mask: Tensor, scores: Tensor, *columns: Tensor) -> tuple[Tensor, ...]:
    """Remove the rows where `mask` is false, or with static shapes mark them as padding.

    Args:
        mask: boolean [B].
        scores: [B].
        columns: each [B, ...].

    Returns:
        The filtered `scores`, followed by the filtered `columns`.
    """
    if is_static_shape_mode():
        return scores.where(mask, PADDING_SCORE), *columns
    (rows,) = mask.nonzero(as_tuple=True)
    return tuple(column[rows] for column in (scores, *columns))


def filter_entries_by_mask(
    mask: Tensor, scores: Tensor, max_detections: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply `filter_by_mask` to the entries of `scores` [R, K], with a boolean `mask` [R, K].

    Args:
        max_detections: if positive, how many entries a class-wise NMS will keep. Static shapes
            then omit entries that cannot be among those.

    Returns:
        The scores [D], row indices [D] and column indices [D].
    """
    if not is_static_shape_mode():
        rows, columns = mask.nonzero(as_tuple=True)
        return scores[rows, columns], rows, columns
    scores, classes = scores.where(mask, PADDING_SCORE), None
    if 0 < max_detections < scores.shape[1]:
        # NMS keeps each class's best entry, so these maxima alone would fill its output.
        maxima, classes = scores.amax(0).topk(max_detections)
        scores = scores.index_select(1, classes)
        scores = scores.where(scores >= maxima[-1], PADDING_SCORE)
    index, width = torch.arange(scores.numel(), device=scores.device), scores.shape[1]
    columns = index % width
    return scores.flatten(), index // width, columns if classes is None else classes[columns]


def mark_valid_rows(valid: Tensor) -> AbstractContextManager[None]:
    """Return a context in which per-RoI layers skip the rows where `valid` [R] is false."""
    return override_mode("valid_rows", valid)


def get_valid_rows(row_count: int) -> Tensor | None:
    """Return the mask of the enclosing `mark_valid_rows`, if it has `row_count` rows."""
    valid = get_mode("valid_rows")
    return valid if valid is not None and len(valid) == row_count else None


def compact_rows(masks: Tensor) -> tuple[list[Tensor], Tensor]:
    """Select rows by G boolean `masks` [G, R]. Row 0 is always selected, so no result is empty.

    Returns:
        The selected indices of each mask; and [G, R], each selected row's position in their
        concatenation. An unselected row has the position of a selected one.
    """
    masks = masks | (torch.arange(masks.shape[1], device=masks.device) == 0)
    indices = [mask.nonzero()[:, 0] for mask in masks]
    for mask_indices in indices:
        torch._check(mask_indices.shape[0] > 0)
    # TensorRT has no integer cumulative sum.
    return indices, (masks.flatten().float().cumsum(0).long() - 1).view(masks.shape)


def map_valid_rows(function: Callable[..., Tensor], *columns: Tensor) -> Tensor:
    """Return the row-wise `function(*columns)`, undefined in rows that `mark_valid_rows` omits."""
    if (valid := get_valid_rows(columns[0].shape[0])) is None:
        return function(*columns)
    (indices,), (positions,) = compact_rows(valid[None])
    outputs = function(*(column.index_select(0, indices) for column in columns))
    return outputs.index_select(0, positions)


def select_topk(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the values and indices of `scores.topk(count)`, for a last axis of any length.

    If it is shorter than `count`, the result is short in eager mode and padded when traced.
    """
    # Only a traced graph has to handle axes of unknown length.
    if not torch.compiler.is_compiling():
        return scores.topk(min(count, scores.shape[-1]))
    top_scores, index = F.pad(scores, (0, count), value=PADDING_SCORE).topk(count)
    return top_scores, index.where(top_scores > PADDING_SCORE, 0)


def make_vector(values: Sequence[float], like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)` with no host-to-device copy; symbolic sizes stay dynamic."""
    return torch.cat([like.new_full((1,), value) for value in values])
