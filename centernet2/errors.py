"""Errors that a user can correct. The commands print their message without a traceback."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class CenterNet2Error(Exception):
    """Base class of this package's errors, except `InstallError`."""


class ConfigError(CenterNet2Error):
    """A config file, an override or an argument is invalid."""


class DataError(CenterNet2Error):
    """A dataset or an image is missing or invalid."""


class WeightsError(CenterNet2Error):
    """Weights are missing, unreadable, or belong to another model."""


class TrainingError(CenterNet2Error):
    """Training stopped before its end."""


class DistributedError(CenterNet2Error):
    """Another process of a distributed job has exited, or is unreachable."""


class ExportError(CenterNet2Error):
    """A model cannot be exported, or its export does not agree with it."""


class InstallError(ImportError):
    """Detectron2 or an optional library is missing, or was built for another PyTorch."""


@contextmanager
def reraise_as_config_error(component: str) -> Iterator[None]:
    """Convert the errors that library builders raise for an invalid config of `component`."""
    try:
        yield
    except (AssertionError, KeyError, ValueError) as error:
        is_unregistered = isinstance(error, KeyError) and "registry" in str(error)
        hint = ". Import the module that registers it, with --import." if is_unregistered else ""
        raise ConfigError(
            f"The config does not describe a valid {component}: {error!r}{hint}"
        ) from error


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with status 1 and a message on these errors or `OSError`, and with 130 on Ctrl-C."""
    try:
        yield
    except (CenterNet2Error, OSError, InstallError) as error:
        sys.stderr.write(f"error: {error}\n")  # One write, since ranks share the stream.
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def format_truncated_list(items: Sequence[str], max_items: int = 4, separator: str = ", ") -> str:
    """Return the first `max_items` of `items` joined by `separator`, and the count of the rest."""
    rest = [f"and {len(items) - max_items} more"] if len(items) > max_items else []
    return separator.join([*items[:max_items], *rest])
