"""ONNX Runtime and OpenVINO behind one interface, which saves, loads and runs a graph."""

import contextlib
import re
import sys
import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from centernet2.errors import ConfigError
from centernet2.inference.backends.export_metadata import METADATA_KEY
from centernet2.utils.logging import logger
from centernet2.utils.optional_imports import import_optional

Arrays = dict[str, np.ndarray]

_CPU_PROVIDER, _CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


class Runtime(ABC):
    """A loaded model.

    Attributes:
        suffixes: of the format's files, starting with the main one.
        metadata: the JSON of `ExportMetadata`, or None if the file has none.
    """

    suffixes: ClassVar[tuple[str, ...]]
    metadata: str | None

    @abstractmethod
    def __init__(self, path: Path, device: str | None) -> None:
        """Load `path` on `device`, or raise `ConfigError`. None selects the fastest usable one."""

    @abstractmethod
    def __call__(self, inputs: Arrays) -> Arrays:
        """Run the graph on `inputs` by name, and return its outputs by name."""

    @staticmethod
    @abstractmethod
    def import_library() -> Any:
        """Return the runtime's module, or raise `InstallError`."""

    @classmethod
    @abstractmethod
    def save(cls, graph: Any, metadata: str, path: Path) -> None:
        """Write the `onnx.ModelProto` `graph` and its JSON `metadata` to `path`."""


class OnnxRuntime(Runtime):
    suffixes = (".onnx",)

    def __init__(self, path: Path, device: str | None) -> None:
        if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", device):
            raise ConfigError(f"ONNX models run on 'cpu', 'cuda' or 'cuda:N', not on '{device}'.")
        ort = self.import_library()
        use_cuda = torch.cuda.is_available() if device is None else device != "cpu"
        has_provider = _CUDA_PROVIDER in ort.get_available_providers()
        providers: list[Any] = [_CPU_PROVIDER]
        if use_cuda and has_provider:
            providers.insert(0, (_CUDA_PROVIDER, _build_cuda_options(device or "cuda")))
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        # Idle threads would otherwise spin on the cores that decode the next image.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with contextlib.redirect_stdout(sys.stderr):  # It prints provider errors to stdout.
            self._session = ort.InferenceSession(str(path), options, providers)
        # ONNX Runtime drops a provider that fails to load or to run, and continues on the CPU.
        self._session.disable_fallback()
        if use_cuda and _CUDA_PROVIDER not in self._session.get_providers():
            cause = (
                f"ONNX Runtime's {_CUDA_PROVIDER} failed to initialize. Check the device index, "
                "and that onnxruntime-gpu matches the installed CUDA and cuDNN."
                if has_provider
                else f"ONNX Runtime has no {_CUDA_PROVIDER}. Replace the onnxruntime package with "
                "onnxruntime-gpu."
            )
            if device is not None:
                raise ConfigError(f"Cannot use the device '{device}': {cause}")
            logger.warning(f"Running {path.name} on the CPU: {cause}")
        elif device is None:
            logger.info(f"Running {path.name} on the {'GPU' if use_cuda else 'CPU'}.")
        self._output_names = [output.name for output in self._session.get_outputs()]
        self.metadata = self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)

    def __call__(self, inputs: Arrays) -> Arrays:
        outputs = self._session.run(self._output_names, inputs)
        return dict(zip(self._output_names, outputs, strict=True))

    @staticmethod
    def import_library() -> Any:
        return import_optional("onnxruntime", "onnx")

    @classmethod
    def save(cls, graph: Any, metadata: str, path: Path) -> None:
        import_optional("onnx", "onnx").helper.set_model_props(graph, {METADATA_KEY: metadata})
        path.write_bytes(graph.SerializeToString())


def _build_cuda_options(device: str) -> dict[str, str]:
    # Under torchrun, "cuda" is the device of this rank.
    default_index = torch.cuda.current_device() if torch.cuda.is_available() else 0
    return {
        "device_id": device.partition(":")[2] or str(default_index),
        # The default benchmarks every convolution again for each new image size.
        "cudnn_conv_algo_search": "HEURISTIC",
    }


class OpenVinoRuntime(Runtime):
    suffixes = (".xml", ".bin")

    def __init__(self, path: Path, device: str | None) -> None:
        if device not in (None, "cpu"):
            raise ConfigError(f"OpenVINO models run on 'cpu', not on '{device}'.")
        core = self.import_library().Core()
        from centernet2.inference.backends.openvino_winograd import rewrite_convolutions

        model = core.read_model(path)
        has_metadata = model.has_rt_info(METADATA_KEY)
        self.metadata = model.get_rt_info(METADATA_KEY).astype(str) if has_metadata else None
        rewrite_convolutions(model)
        properties = {
            # The default is 16 bits on some CPUs, which shifts boxes by whole pixels.
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        }
        self._request = core.compile_model(model, "CPU", properties).create_infer_request()
        self._lock = threading.Lock()
        if device is None:
            logger.info(f"Running {path.name} on the CPU.")

    def __call__(self, inputs: Arrays) -> Arrays:
        with self._lock:
            outputs = self._request.infer(inputs)
        return {port.any_name: array for port, array in outputs.items()}

    @staticmethod
    def import_library() -> Any:
        return import_optional("openvino", "openvino")

    @classmethod
    def save(cls, graph: Any, metadata: str, path: Path) -> None:
        openvino = cls.import_library()
        model = openvino.Core().read_model(graph.SerializeToString())
        model.set_rt_info(metadata, METADATA_KEY)
        openvino.save_model(model, path, compress_to_fp16=False)


RUNTIME_BY_FORMAT: dict[str, type[Runtime]] = {"onnx": OnnxRuntime, "openvino": OpenVinoRuntime}
RUNTIME_BY_SUFFIX = {runtime.suffixes[0]: runtime for runtime in RUNTIME_BY_FORMAT.values()}
