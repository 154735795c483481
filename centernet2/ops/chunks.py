"""Splitting a large matrix into chunks that fit in the CPU cache."""

from torch import Tensor

_CHUNK_SIZE = 2**18  # Elements.


def split_into_chunks(matrix: Tensor) -> list[slice]:
    """Return row slices that cover `matrix` [R, C]; on a GPU, a single slice."""
    row_count, column_count = matrix.shape
    chunk_rows = max(_CHUNK_SIZE // max(column_count, 1) if matrix.is_cpu else row_count, 1)
    return [slice(start, start + chunk_rows) for start in range(0, row_count, chunk_rows)]
