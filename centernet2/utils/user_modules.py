"""Importing the modules that `--import` names."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

from centernet2.errors import ConfigError


def import_user_modules(modules: Iterable[str]) -> None:
    """Import each of `modules` once, so that it can register models, losses or datasets.

    Args:
        modules: module names or `.py` paths. As for `python -m` and `python FILE`, the working
            directory or the file's directory is prepended to `sys.path`.

    Raises:
        ConfigError: a module does not exist, or raises an exception.
    """
    for module in modules:
        path = Path(module).expanduser().resolve()
        is_path = path.suffix == ".py"
        if is_path and not path.is_file():
            raise ConfigError(f"--import {module}: the file does not exist.")
        if (directory := str(path.parent if is_path else Path.cwd())) not in sys.path:
            sys.path.insert(0, directory)
        try:
            if is_path:
                _import_file(path)
            else:
                importlib.import_module(module)
        except Exception as error:
            raise ConfigError(f"--import {module}: {_describe_error(error, directory)}") from error


def _import_file(path: Path) -> None:
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return
        name += "_"  # Another module has this name, such as the standard library's `code`.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise


def _describe_error(error: Exception, directory: str) -> str:
    """Return `error` with the innermost line of the user's `directory` that led to it."""
    locations = [
        f" ({frame.filename}, line {frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_relative_to(directory)
        and frame.filename != __file__
        and "site-packages" not in Path(frame.filename).relative_to(directory).parts
    ]
    return f"{type(error).__name__}: {error}{locations[-1] if locations else ''}"
