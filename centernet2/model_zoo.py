"""Loading configs by zoo name or by path, and pretrained models by zoo name."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import nn

from centernet2.checkpoint import find_checkpoint, load_for_inference, read_checkpoint
from centernet2.checkpoint.download import get_checkpoint_url as get_checkpoint_url
from centernet2.checkpoint.published import PUBLISHED_MODELS
from centernet2.config import Opts, get_default_config, merge_overrides, parse_opts
from centernet2.config.loader import read_config_file
from centernet2.errors import ConfigError
from centernet2.utils.file_io import PathLike

# A wheel has the configs inside the package, and a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parent
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)


def get(name: str, trained: bool = False, device: str | None = None) -> nn.Module:
    """Build the zoo model `name`, in training mode, as Detectron2's `model_zoo.get` does.

    Args:
        trained: load its published checkpoint, which is downloaded once. Otherwise the weights
            are random, except those that a timm backbone downloads.
        device: by default the GPU, if there is one.

    Raises:
        WeightsError: `name` has no published checkpoint, or it cannot be downloaded.
    """
    name = name.removesuffix(".yaml")
    config = PUBLISHED_MODELS[name].config if name in PUBLISHED_MODELS else name
    cfg = get_config(config, ["MODEL.DEVICE", device] if device else ())
    if not trained:
        return build_model(cfg)
    get_checkpoint_url(name)  # Raises unless `name` was published.
    cfg.MODEL.WEIGHTS = str(find_checkpoint(name))
    model = build_model(cfg)
    load_for_inference(model, read_checkpoint(cfg.MODEL.WEIGHTS))
    return model


def get_config_names() -> list[str]:
    """Return the sorted names of the zoo's configs, without the base configs."""
    return sorted(name for name in _list_zoo_files() if not name.startswith("Base"))


def get_config_file(config: PathLike) -> Path:
    """Return the file for `config`, a path or a zoo name. Raises `ConfigError` if there is none."""
    if Path(config).is_file():
        return Path(config)
    if (path := _list_zoo_files().get(str(config).removesuffix(".yaml"))) is None:
        raise ConfigError(
            f"'{config}' is neither a config file nor one of: {', '.join(get_config_names())}."
        )
    return path


def get_config(config: PathLike, opts: Opts = ()) -> CfgNode:
    """Load a config without executing code from it. `_BASE_` may be a zoo name, or a list.

    Args:
        config: a path or a zoo name.
        opts: alternating keys and values to merge last.

    Returns:
        An unfrozen config. A directory `auto` in `OUTPUT_DIR` is replaced by the file's stem.
    """
    path = get_config_file(config)
    cfg = get_default_config()
    for source, values in _read_with_bases(path, ()):
        merge_overrides(cfg, values, str(source))
    merge_overrides(cfg, parse_opts(opts))
    if "auto" in (components := Path(cfg.OUTPUT_DIR).parts)[1:]:
        cfg.OUTPUT_DIR = str(Path(*(path.stem if name == "auto" else name for name in components)))
    return cfg


def get_override_keys(config: PathLike, opts: Opts = ()) -> set[str]:
    """Return the keys that the user set, which auto-configuration must not change.

    Args:
        config: a path or a zoo name. The keys in this file count, but not those in its bases. In
            a file named as a zoo config, only the keys that were added or changed count.
        opts: alternating keys and values. All its keys count.
    """
    path = get_config_file(config)
    zoo_path = _list_zoo_files().get(path.stem)
    zoo_items = read_config_file(zoo_path).items() if zoo_path else ()
    file_keys = {item[0] for item in read_config_file(path).items() if item not in zoo_items}
    return (file_keys - {"_BASE_"}) | set(parse_opts(opts))


def _list_zoo_files() -> dict[str, Path]:
    return {path.stem: path for path in CONFIG_DIR.rglob("*.yaml")}


def _read_with_bases(
    path: Path, descendants: tuple[Path, ...]
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the path and values of each base of `path`, then of `path`, in merge order."""
    if path.resolve() in descendants:
        raise ConfigError(f"{path} inherits from itself.")
    values = read_config_file(path)
    bases = values.pop("_BASE_", [])
    for base in bases if isinstance(bases, list) else [bases]:
        base_path = path.parent / Path(str(base).replace("\\", "/")).expanduser()
        try:
            base_path = base_path if base_path.is_file() else get_config_file(str(base))
        except ConfigError as error:
            raise ConfigError(f"_BASE_ in {path}: {error}") from None
        yield from _read_with_bases(base_path, (*descendants, path.resolve()))
    yield path, values
