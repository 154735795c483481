"""Checkpoints in the format that `torch.save` wrote before PyTorch 1.6."""

import os

import numpy as np
import pytest
import torch

from centernet2.checkpoint import read_checkpoint
from centernet2.errors import WeightsError


def save_legacy_file(content, directory):
    torch.save(content, path := directory / "model.pth", _use_new_zipfile_serialization=False)
    return path


def test_dtypes_strides_and_shared_storages_are_preserved(tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    expected = {
        "matrix": torch.nn.Parameter(matrix),
        "view": matrix[1:, 1:].T,
        "half": matrix.half(),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 4),
    }
    path = save_legacy_file({"model": expected, "learning_rate": np.float64(0.1)}, tmp_path)
    torch.testing.assert_close(read_checkpoint(path).weights, expected, rtol=0, atol=0)


def test_truncated_file_is_rejected(tmp_path):
    path = save_legacy_file({"weight": torch.ones(8)}, tmp_path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(WeightsError, match="corrupt"):
        read_checkpoint(path)


def test_reference_to_function_is_rejected(tmp_path):
    with pytest.raises(WeightsError, match="would run code"):
        read_checkpoint(save_legacy_file({"model": os.getpid}, tmp_path))
