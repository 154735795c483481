"""The `centernet2` command. Each subcommand's module has `add_arguments` and `run`.

Each `run` imports its job lazily, so that `--help` and `score` do not import PyTorch.
"""

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence

from centernet2 import __version__
from centernet2._environment import load_detectron2
from centernet2.cli import (
    average,
    check,
    convert,
    demo,
    evaluate,
    export,
    models,
    predict,
    score,
    submit,
    train,
)
from centernet2.errors import exit_on_error
from centernet2.utils.arguments import add_import_argument
from centernet2.utils.logging import log_to_console
from centernet2.utils.user_modules import import_user_modules

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "score": score,
    "predict": predict,
    "export": export,
    "submit": submit,
    "average": average,
    "models": models,
    "check": check,
    "convert": convert,
    "demo": demo,
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the subcommand in `argv`, which defaults to the arguments of the process."""
    tokens = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="centernet2", description="Train, evaluate, run and export object detectors."
    )
    parser.add_argument("--version", action="version", version=f"centernet2 {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        add_import_argument(subparser)
    if not tokens or tokens[0] not in _COMMANDS:
        parser.parse_args(tokens or ["--help"])
    # Only a parser without subcommands accepts options between positional arguments.
    args = subparsers.choices[tokens[0]].parse_intermixed_args(tokens[1:])
    user_modules = vars(args).pop("user_modules")
    log_to_console()
    with exit_on_error():
        if tokens[0] != "score" or user_modules:
            _load_libraries()
            _configure_pillow()
        import_user_modules(user_modules)
        _COMMANDS[tokens[0]].run(args)


def _load_libraries() -> None:
    """Import the libraries, and exclude their many permanent objects from garbage collection."""
    if "centernet2.engine" in sys.modules:
        return
    gc.disable()
    try:
        load_detectron2()
        import centernet2.engine  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()
        # Triton's bindings report objects that are still frozen at exit as leaks.
        atexit.register(gc.unfreeze)


def _configure_pillow() -> None:
    """Raise Pillow's pixel limit, which rejects many aerial and microscopy images."""
    from PIL import Image

    from centernet2.data.image_io import MAX_IMAGE_PIXELS

    Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS
