"""Sparse-dense matrix products, on which the CPU's RoIAlign and Winograd transforms are built.

A channels-last feature map is a dense matrix with one row per location. Any linear operation over
locations that is the same for all channels is a sparse matrix times it, which `embedding_bag`
computes at cache bandwidth.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class SparseMatrix:
    """A constant matrix with E nonzero entries, in compressed sparse row (CSR) order.

    Attributes:
        counts: [rows], the number of entries in each row.
        columns: [E], the column of each entry.
        values: [E].
        width: the number of columns.
    """

    counts: Tensor
    columns: Tensor
    values: Tensor
    width: int

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Return the product [rows, C] with `dense` [width, C]. Gradients flow to `dense`."""
        return _SparseMatmul.apply(dense, self)

    @cached_property
    def starts(self) -> Tensor:
        """[rows], the index of each row's first entry."""
        return (self.counts.cumsum(0) - self.counts).to(self.columns.dtype)

    @cached_property
    def transposed(self) -> "SparseMatrix":
        """The transpose, computed once."""
        order = self.columns.argsort(stable=True)
        rows = torch.repeat_interleave(self.counts).to(self.columns.dtype)
        return SparseMatrix(
            counts=torch.bincount(self.columns, minlength=self.width),
            columns=rows.index_select(0, order),
            values=self.values.index_select(0, order),
            width=len(self.counts),
        )


class _SparseMatmul(torch.autograd.Function):
    """`embedding_bag`'s backward pass is several times slower than the transposed product."""

    @staticmethod
    def forward(ctx: Any, dense: Tensor, matrix: SparseMatrix) -> Tensor:
        ctx.matrix = matrix
        return F.embedding_bag(
            matrix.columns,
            dense.detach().contiguous(),
            matrix.starts,
            mode="sum",
            per_sample_weights=matrix.values,
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.matrix.transposed @ grad, None


def flatten_nhwc(features: Tensor) -> Tensor:
    """Return `features` [N, C, H, W] as [N*H*W, C]; a view if it is channels-last."""
    return features.permute(0, 2, 3, 1).reshape(-1, features.shape[1])


def unflatten_nchw(dense: Tensor, batch_size: int, height: int, width: int) -> Tensor:
    """Return `dense` [N*H*W, C] as a channels-last view [N, C, H, W]."""
    return dense.view(batch_size, height, width, dense.shape[1]).permute(0, 3, 1, 2)


def enumerate_window_locations(heights: Tensor, widths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Enumerate the locations of variable-sized windows, each in row-major order.

    Args:
        heights, widths: [windows] integers.

    Returns:
        For each of the sum(heights * widths) locations: its window, and its row and column in it.
    """
    areas = heights * widths
    window = torch.repeat_interleave(areas)
    starts = (areas.cumsum(0) - areas).to(areas.dtype)
    position = torch.arange(len(window), dtype=areas.dtype, device=areas.device)
    position -= starts.index_select(0, window)
    width = widths.index_select(0, window)
    row = position // width
    return window, row, position - row * width
