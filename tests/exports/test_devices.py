"""The choice of ONNX Runtime's execution provider, with the library and the GPU mocked."""

from pathlib import Path
from unittest.mock import Mock, call

import pytest
import torch

from centernet2.errors import ConfigError
from centernet2.inference.backends import runtimes
from centernet2.inference.backends.runtimes import OnnxRuntime, OpenVinoRuntime

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
PATH = Path("model.onnx")


@pytest.fixture
def logger(monkeypatch):
    monkeypatch.setattr(runtimes, "logger", Mock())
    return runtimes.logger


@pytest.fixture
def mock_onnxruntime(monkeypatch):
    def install(has_gpu=True, available=(CUDA, CPU), loadable=(CUDA, CPU)):
        ort = Mock()
        ort.get_available_providers.return_value = list(available)
        session = ort.InferenceSession.return_value
        session.get_outputs.return_value = []

        def get_providers():
            providers = ort.InferenceSession.call_args.args[2]
            names = [item if isinstance(item, str) else item[0] for item in providers]
            return [name for name in names if name in loadable]

        session.get_providers = get_providers
        monkeypatch.setattr(OnnxRuntime, "import_library", lambda self: ort)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
        return ort

    return install


@pytest.mark.parametrize(("device", "device_id"), [(None, "3"), ("cuda", "3"), ("cuda:1", "1")])
def test_gpu_is_used_without_runtime_fallback(device, device_id, mock_onnxruntime, logger):
    ort = mock_onnxruntime()
    OnnxRuntime(PATH, device)
    (name, options), _ = ort.InferenceSession.call_args.args[2]
    assert (name, options["device_id"]) == (CUDA, device_id)
    ort.InferenceSession.return_value.disable_fallback.assert_called_once()
    logger.warning.assert_not_called()


@pytest.mark.parametrize(("device", "has_gpu"), [("cpu", True), (None, False)])
def test_cpu_is_used_on_request_or_without_gpu(device, has_gpu, mock_onnxruntime, logger):
    ort = mock_onnxruntime(has_gpu)
    OnnxRuntime(PATH, device)
    assert ort.InferenceSession.call_args.args[2] == [CPU]
    expected = [] if device else [call.info("Running model.onnx on the CPU.")]
    assert logger.mock_calls == expected


@pytest.mark.parametrize(
    ("providers", "cause"),
    [({"available": [CPU]}, f"has no {CUDA}"), ({"loadable": [CPU]}, "failed to initialize")],
)
def test_unusable_provider_raises_if_requested_else_warns(
    providers, cause, mock_onnxruntime, logger
):
    mock_onnxruntime(**providers)
    with pytest.raises(ConfigError, match=f"device 'cuda': .*{cause}"):
        OnnxRuntime(PATH, "cuda")
    OnnxRuntime(PATH, None)
    (message,) = logger.warning.call_args.args
    assert "on the CPU" in message and cause in message


@pytest.mark.parametrize(
    ("runtime_class", "device"), [(OnnxRuntime, "cuda:x"), (OpenVinoRuntime, "cuda")]
)
def test_unsupported_device_raises(runtime_class, device):
    with pytest.raises(ConfigError, match=f"not on '{device}'"):
        runtime_class(PATH, device)
