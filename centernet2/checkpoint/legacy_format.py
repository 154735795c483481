"""Reads the format that `torch.save` wrote before PyTorch 1.6, without executing code from it.

From PyTorch 2.16, `torch.load(weights_only=True)` rejects this format. A file is five pickles
(magic number, protocol, system information, content, storage keys), then for each key an int64
element count and the storage's bytes.
"""

import pickle
from collections.abc import Mapping
from io import BufferedReader
from typing import Any

import torch
from torch import Tensor

LEGACY_HEADER = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


class RestrictedUnpickler(pickle.Unpickler):
    """Resolves only the qualified names in `allowed_globals`."""

    def __init__(self, file: BufferedReader, allowed_globals: Mapping[str, Any]) -> None:
        super().__init__(file, encoding="latin1")  # The oldest files were written by Python 2.
        self._allowed_globals = allowed_globals

    def find_class(self, module: str, name: str) -> Any:
        if (value := self._allowed_globals.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is not plain data")
        return value


class _TensorUnpickler(RestrictedUnpickler):
    """Builds tensors as views of the flat tensors in `storages`, which the caller then fills."""

    def __init__(self, file: BufferedReader, allowed_globals: Mapping[str, Any]) -> None:
        tensor_globals = {
            "torch._utils._rebuild_tensor_v2": lambda storage, offset, size, stride, *_: (
                storage.as_strided(size, stride, storage.storage_offset() + offset)
            ),
            "torch._utils._rebuild_parameter": lambda data, *_: data,
        }
        super().__init__(file, {**allowed_globals, **tensor_globals})
        self.storages: dict[str, Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name.endswith("Storage"):
            return torch.serialization.StorageType(name).dtype
        return super().find_class(module, name)

    def persistent_load(self, pid: Any) -> Tensor:
        _, dtype, key, _, element_count, view = pid
        if key not in self.storages:
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        return self.storages[key] if view is None else self.storages[key].narrow(0, *view[1:])


def load_legacy_file(file: BufferedReader, allowed_globals: Mapping[str, Any]) -> Any:
    """Return the content of `file`, with its tensors on the CPU.

    Args:
        file: a binary file positioned at `LEGACY_HEADER`.
        allowed_globals: the objects, besides tensors, that it may refer to, by qualified name.
    """
    for _ in range(3):
        RestrictedUnpickler(file, {}).load()
    unpickler = _TensorUnpickler(file, allowed_globals)
    content = unpickler.load()
    for key in RestrictedUnpickler(file, {}).load():
        storage = unpickler.storages.pop(key)
        element_count = int.from_bytes(file.read(8), "little")
        byte_count = file.readinto(storage.view(torch.uint8).numpy())
        if (element_count, byte_count) != (storage.numel(), storage.nbytes):
            raise pickle.UnpicklingError(f"storage {key} is truncated")
    if unpickler.storages:
        raise pickle.UnpicklingError(f"storages {list(unpickler.storages)} have no data")
    return content
