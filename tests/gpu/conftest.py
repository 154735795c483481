import pytest
import torch


@pytest.fixture(autouse=True)
def exact_gpu(monkeypatch):
    """PyTorch's default for convolutions, TF32, rounds too coarsely to compare with a CPU."""
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
