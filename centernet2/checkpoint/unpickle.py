"""Loads `.pth` and `.pkl` files without executing code from them."""

import codecs
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from centernet2.checkpoint.legacy_format import (
    LEGACY_HEADER,
    RestrictedUnpickler,
    load_legacy_file,
)
from centernet2.errors import WeightsError

# The classes of the hyperparameters that training loops save beside the weights: OmegaConf's
# containers with the types that they refer to, and parsed command lines.
_HYPERPARAMETER_GLOBALS = (
    *("omegaconf.listconfig.ListConfig", "omegaconf.dictconfig.DictConfig"),
    *("omegaconf.base.ContainerMetadata", "omegaconf.base.Metadata"),
    *(f"omegaconf.nodes.{name}Node" for name in ("Any", "Boolean", "Float", "Integer", "String")),
    *(f"builtins.{name}" for name in ("bool", "dict", "float", "int", "list", "str")),
    *("typing.Any", "collections.defaultdict", "argparse.Namespace"),
)


class _Placeholder:
    """Is unpickled instead of a hyperparameter, so that no code of the real class runs."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _get_allowed_globals() -> dict[str, Any]:
    """Return the globals of pickled arrays, under the module names of NumPy 1 and 2."""
    constructors = {
        "multiarray._reconstruct": np.zeros(1).__reduce__()[0],
        "multiarray.scalar": np.float32(0).__reduce__()[0],
        "numeric._frombuffer": np.zeros(1).__reduce_ex__(5)[0],
    }
    return {
        "collections.OrderedDict": OrderedDict,
        "_codecs.encode": codecs.encode,
        "numpy.ndarray": np.ndarray,
        "numpy.dtype": np.dtype,
        **{
            f"numpy.{core}.{name}": function
            for core in ("core", "_core")
            for name, function in constructors.items()
        },
    }


def unpickle(path: Path) -> Any:
    """Return the tensors, arrays and plain containers in `path`, on the CPU."""
    with path.open("rb") as file:
        if file.peek().startswith(LEGACY_HEADER):
            return load_legacy_file(file, _get_allowed_globals())
        if path.suffix == ".pkl" and not zipfile.is_zipfile(path):
            return RestrictedUnpickler(file, _get_allowed_globals()).load()
    if zipfile.is_zipfile(path):
        _verify_crc(path)
    dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefd"}
    named_globals = [(value, name) for name, value in _get_allowed_globals().items()]
    named_globals += [(_Placeholder, name) for name in _HYPERPARAMETER_GLOBALS]
    with torch.serialization.safe_globals([*named_globals, *dtypes]):
        return torch.load(path, map_location="cpu", weights_only=True)


def _verify_crc(path: Path) -> None:
    """`torch.load` skips this check, and would return corrupt tensors."""
    try:
        with zipfile.ZipFile(path) as archive:
            # Every CRC is 0 in a file saved under `set_crc32_options(False)`.
            if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
                raise zipfile.BadZipFile(f"its entry {name} fails the CRC check")
    except zipfile.BadZipFile as error:
        raise WeightsError(f"{path} is corrupt: {error}. Copy or download it again.") from None
