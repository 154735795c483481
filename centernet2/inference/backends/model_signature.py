"""A cheap summary of everything in a model that a CUDA graph treats as a constant."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn

from centernet2.modeling.graph_support import has_user_code

_SCALAR_TYPES = frozenset({bool, int, float, str})


class ModelSignature:
    """Tracks submodules, hooks, tensor addresses and attributes, at well under 1 ms per call.

    Tensor values are not tracked, since a graph reads them on each replay.

    Attributes:
        has_user_code: as `graph_support.has_user_code`, at the last `refresh`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._index_modules()

    def refresh(self) -> None:
        """Re-index the model if submodules or hooks were added or removed."""
        if self._get_structure() != self._structure:
            self._index_modules()

    def get_addresses(self) -> object:
        """Changes when a submodule, parameter, gradient or buffer is replaced or moved."""
        tensors = [item for table in self._tensors for item in table.values() if item is not None]
        if torch.is_grad_enabled():
            tensors += [
                item.grad for item in tensors if item.requires_grad and item.grad is not None
            ]
        return self._structure, [(item.data_ptr(), item.requires_grad) for item in tensors]

    def get_attribute_values(self) -> Hashable:
        """Changes with a public attribute, such as a threshold, or with PyTorch's TF32 flags."""
        values = [table.get(name) for table, name in self._attributes]
        return (
            torch.backends.cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
            torch.backends.cuda.matmul.fp32_precision,
            *[value if type(value) in _SCALAR_TYPES else id(value) for value in values],
        )

    def _index_modules(self) -> None:
        modules = list(self._model.modules())
        self.has_user_code = has_user_code(modules)
        self._members: list[Any] = [
            table
            for module in modules
            for table in (module._modules, module._forward_pre_hooks, module._forward_hooks)
        ]
        self._tensors: list[Any] = [
            table for module in modules for table in (module._parameters, module._buffers) if table
        ]
        self._attributes = [entry for module in modules for entry in _list_attributes(vars(module))]
        self._structure = self._get_structure()

    def _get_structure(self) -> tuple[int, ...]:
        return tuple([id(item) for table in self._members if table for item in table.values()])


def _list_attributes(table: dict[Any, Any]) -> Iterator[tuple[dict[Any, Any], Any]]:
    """The (table, key) of each public attribute, in nested dicts and dataclasses too."""
    for key, value in table.items():
        if str(key).startswith("_") or value is None or isinstance(value, torch.Tensor):
            continue
        yield table, key
        if type(value) is dict:
            yield from _list_attributes(value)
        elif dataclasses.is_dataclass(value):
            yield from _list_attributes(getattr(value, "__dict__", {}))
