"""Parsing and merging configs, without executing anything that they contain."""

import ast
import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from centernet2.config.defaults import get_default_config
from centernet2.config.policies import KeyPolicy, has_policy, select_values
from centernet2.config.queries import flatten_config, get_value
from centernet2.config.ranges import validate_value
from centernet2.errors import ConfigError
from centernet2.utils.parsing import parse_yaml, read_yaml

Opts = Sequence[Any]
"""Alternating keys and values, as at the end of a Detectron2 command line."""


def parse_opts(opts: Opts) -> dict[str, Any]:
    """Return `opts` as a dict by dotted key. Raises `ConfigError` if its length is odd."""
    if len(opts) % 2:
        raise ConfigError(f"Config overrides must be KEY VALUE pairs. Got {list(opts)}.")
    return dict(zip(opts[::2], opts[1::2], strict=True))


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the values in the YAML file `path` by dotted key. `_BASE_` is not expanded."""
    try:
        content = read_yaml(path)
    except ValueError as error:
        raise ConfigError(f"{path} is not plain YAML: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} is not a config: it contains no keys.")
    return flatten_config(content)


def restore_config(text: str) -> CfgNode:
    """Parse the output of `CfgNode.dump`, with this machine's defaults for machine-specific keys.

    Unknown keys are kept, since `text` may come from another version of Detectron2.
    """
    cfg = get_default_config()
    machine_defaults = select_values(cfg, KeyPolicy.MACHINE_SPECIFIC)
    cfg.set_new_allowed(True)
    try:
        cfg.merge_from_other_cfg(CfgNode(parse_yaml(text)))
    except ValueError as error:
        raise ConfigError(f"The checkpoint's config cannot be read: {error}") from None
    cfg.set_new_allowed(False)
    merge_overrides(cfg, machine_defaults)
    return cfg


def merge_overrides(
    cfg: CfgNode, overrides: Mapping[str, Any], source: str = "the overrides"
) -> None:
    """Merge `overrides` into `cfg` in place, with `CfgNode.merge_from_list`.

    Args:
        cfg: the config to modify.
        overrides: values, or their Python literals, by dotted key.
        source: the origin of `overrides`, for error messages.

    Raises:
        ConfigError: a key is not in `cfg`, or a value has the wrong type or is out of range.
    """
    current_values = flatten_config(cfg)
    for key, value in overrides.items():
        if key not in current_values:
            matches = difflib.get_close_matches(str(key), current_values, n=1)
            hint = f" Did you mean {matches[0]}?" if matches else ""
            raise ConfigError(f"{key} in {source} is not a config key.{hint}")
        try:
            cfg.merge_from_list([key, _normalize_value(key, value, current_values[key])])
        except (AssertionError, SyntaxError, TypeError, ValueError):
            raise ConfigError(
                f"{key} in {source} is {value!r}, but needs a value like {current_values[key]!r}."
            ) from None
        validate_value(key, get_value(cfg, key), source)


def strip_local_paths(cfg: CfgNode) -> CfgNode:
    """Return a copy of `cfg` in which each path or URL that is not a default is only a name."""

    def strip_directories(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(strip_directories, value))
        is_dataset_name = value in DatasetCatalog and not Path(value).is_absolute()
        return value if is_dataset_name else Path(value).name.partition("?")[0]

    defaults = select_values(get_default_config(), KeyPolicy.LOCAL_PATH)
    overrides = {
        key: strip_directories(value)
        for key, value in select_values(cfg, KeyPolicy.LOCAL_PATH).items()
        if value and value != defaults.get(key)
    }
    cfg = cfg.clone()
    cfg.defrost()
    merge_overrides(cfg, overrides)
    return cfg


def _normalize_value(key: str, value: Any, current: Any) -> Any:
    """`CfgNode` rejects paths, "true", numeric strings and an int for a float, but allows None."""
    if value is None and key == "MODEL.WEIGHTS":
        value = ""
    if isinstance(current, str) and isinstance(value, str | Path):
        return repr(str(value))
    if isinstance(value, str):
        value = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    if value is None and current is not None and not has_policy(key, KeyPolicy.NULLABLE):
        raise ValueError(key)
    return float(value) if type(current) is float and type(value) is int else value
