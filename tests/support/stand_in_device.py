"""A device that computes on the CPU and enforces CUDA's device rules, for machines with no GPU.

Its tensors hold real values, so data-dependent code runs and results can be compared with the
CPU's. It selects the portable non-CPU code paths: `is_cpu` and `is_cuda` are both False. Mixed
precision, streams and pinned memory are not emulated.

Example:
    with use_stand_in_device():
        torch.ones(2, device=DEVICE) + torch.ones(2)  # Raises DeviceError.
"""

import sys
from contextlib import ExitStack, contextmanager
from types import ModuleType

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

# Python code sees PyTorch's device type for out-of-tree backends, which `torch.autocast` and the
# fused optimizers accept. C++ code sees the meta device, because autograd would require any other
# to be registered, irreversibly, as the accelerator of the process. The index distinguishes it
# from plain "meta".
DEVICE = "privateuseone:0"
_PYTHON_DEVICE, _NATIVE_DEVICE = torch.device(DEVICE), torch.device("meta:0")

aten = torch.ops.aten
_COPY_OPERATORS = {aten.copy_, aten._foreach_copy_}
_INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_CONCATENATION_OPERATORS = {aten.cat, aten.stack}


class DeviceError(Exception):
    """A device rule was violated. Not a RuntimeError, so that no fallback handler swallows it."""


class StandInTensor(Tensor):
    """Metadata of a tensor on `DEVICE`, whose values are in a CPU storage."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = _PYTHON_DEVICE
    is_meta = False

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise DeviceError(f"{operator} was called outside use_stand_in_device().")

    def to(self, *args, **kwargs):
        """Return `self`, not a copy, if the device and the dtype are unchanged."""
        args, kwargs = tree_map_only(str | torch.device, _get_native_device, (args, kwargs))
        return super().to(*args, **kwargs)

    # The next three would convert Python sequences to meta tensors, which have no values.

    def new_tensor(self, data, **kwargs):
        return torch.tensor(data, **{"dtype": self.dtype, "device": DEVICE} | kwargs)

    def __getitem__(self, index):
        return super().__getitem__(_convert_index_lists(index))

    def __setitem__(self, index, value):
        super().__setitem__(_convert_index_lists(index), value)

    def numpy(self, *, force=False):
        if not force:
            raise DeviceError(f"Cannot convert a {DEVICE} tensor to NumPy; call cpu() first.")
        return self.cpu().numpy(force=True)

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return _unwrap_tensor(self).data_ptr()

    def __repr__(self):
        return f"StandInTensor({_unwrap_tensor(self)})"


def _get_native_device(device):
    return _NATIVE_DEVICE if torch.device(device).type == _PYTHON_DEVICE.type else device


def _convert_index_lists(index):
    """Return `index` with its lists replaced by CPU index tensors."""
    if isinstance(index, tuple):
        return tuple(map(_convert_index_lists, index))
    if isinstance(index, list):
        return torch.tensor(index, dtype=None if index else torch.int64)
    return index


def _wrap_tensor(cpu_tensor):
    """Return a `StandInTensor` that aliases `cpu_tensor`."""
    tensor = Tensor._make_wrapper_subclass(
        StandInTensor,
        cpu_tensor.shape,
        strides=cpu_tensor.stride(),
        storage_offset=cpu_tensor.storage_offset(),
        dtype=cpu_tensor.dtype,
        device=_NATIVE_DEVICE,
    )
    # Assignment to `tensor.data` replaces the storage, but would keep an attribute of the tensor.
    tensor.untyped_storage().cpu_storage = cpu_tensor.untyped_storage()
    return tensor


def _unwrap_tensor(tensor):
    """Return a CPU tensor that aliases the `StandInTensor`."""
    return torch.empty(0, dtype=tensor.dtype).set_(
        tensor.untyped_storage().cpu_storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def _check_operands(operator, args, kwargs):
    """Raise DeviceError for a CPU operand that CUDA would reject beside a CUDA operand."""
    packet, parameters = operator.overloadpacket, operator._schema.arguments
    if packet in _COPY_OPERATORS:
        return
    for index, parameter in enumerate(parameters):
        value = args[index] if index < len(args) else kwargs.get(parameter.name)
        for tensor in value if isinstance(value, list) else [value]:
            if isinstance(tensor, Tensor) and tensor.is_meta:
                raise NotImplementedError(
                    f"{operator} received a meta tensor as '{parameter.name}'. StandInTensor must "
                    "override the method that created it, as it does new_tensor."
                )
            if not (isinstance(tensor, Tensor) and tensor.is_cpu):
                continue
            is_index = packet in _INDEXING_OPERATORS and parameter.name == "indices"
            accepts_scalar = not parameter.is_write and packet not in _CONCATENATION_OPERATORS
            if not (is_index or (accepts_scalar and tensor.dim() == 0)):
                raise DeviceError(
                    f"{operator} mixes devices: '{parameter.name}' of shape {list(tensor.shape)} "
                    f"is on the CPU, and another operand is on {DEVICE}."
                )


class _StandInMode(TorchDispatchMode):
    """Runs each operator that involves `DEVICE` with the CPU kernel."""

    def __init__(self, allow_float64):
        super().__init__()
        self._allow_float64 = allow_float64

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        aliases = {}  # The tensor on the device, by the id of its CPU alias.

        def unwrap_argument(value):
            if isinstance(value, StandInTensor):
                cpu_tensor = _unwrap_tensor(value)
                aliases[id(cpu_tensor)] = value
                return cpu_tensor
            return list(map(unwrap_argument, value)) if isinstance(value, list) else value

        cpu_args = list(map(unwrap_argument, args))
        cpu_kwargs = {name: unwrap_argument(value) for name, value in kwargs.items()}
        if (target := kwargs.get("device")) is None:
            if not aliases:
                return operator(*args, **kwargs)
            _check_operands(operator, args, kwargs)
        elif _get_native_device(target) == _NATIVE_DEVICE:
            cpu_kwargs["device"] = torch.device("cpu")
        else:
            return operator(*cpu_args, **cpu_kwargs)
        if kwargs.get("generator") is not None:
            raise DeviceError(f"{operator} on {DEVICE} received a CPU generator.")
        if "mkldnn" in operator.name() or "onednn" in operator.name():
            raise DeviceError(f"{operator} is implemented for the CPU, not for {DEVICE}.")

        def wrap_result(value):
            if isinstance(value, list | tuple):
                return type(value)(map(wrap_result, value))
            if not isinstance(value, Tensor):
                return value
            if value.dtype == torch.float64 and not self._allow_float64:
                raise DeviceError(f"{operator} returns float64, which MPS does not support.")
            if not operator._schema.is_mutable:
                return _wrap_tensor(value)
            if (tensor := aliases.get(id(value))) is None:
                return value if operator.overloadpacket is aten.copy_ else _wrap_tensor(value)
            # `out=` arguments and operators such as `squeeze_` change the metadata.
            if (tensor.shape, tensor.stride()) != (value.shape, value.stride()):
                updated_tensor = _wrap_tensor(value)
                with torch._C._DisableTorchDispatch():
                    tensor.data = updated_tensor
            return tensor

        return wrap_result(operator(*cpu_args, **cpu_kwargs))


@contextmanager
def use_stand_in_device(allow_float64=True):
    """Make `DEVICE` available in the current thread. All global state is restored on exit.

    Args:
        allow_float64: if False, a float64 tensor on the device raises DeviceError, as on MPS,
            and `is_mps` is True.
    """
    backend = ModuleType(f"torch.{_PYTHON_DEVICE.type}")
    vars(backend).update(
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setattr(torch, _PYTHON_DEVICE.type, backend, raising=False)
        patch.setitem(sys.modules, backend.__name__, backend)
        patch.setattr(StandInTensor, "is_mps", not allow_float64)
        # `torch.tensor(data, device=...)` otherwise copies with dispatch modes disabled.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        stack.enter_context(_StandInMode(allow_float64))
        yield
