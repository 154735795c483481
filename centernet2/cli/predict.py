"""Detect objects in images, videos, directories and live streams."""

import re
from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from centernet2.cli import arguments


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_model_argument(parser)
    parser.add_argument(
        "sources",
        metavar="SOURCE",
        nargs="+",
        help="images, videos, directories, glob patterns, a camera index or a stream URL; then any "
        "KEY VALUE overrides",
    )
    parser.add_argument("--output", metavar="DIR", help="default: a new directory, predictions")
    parser.add_argument("--resume", action="store_true", help="resume an interrupted command")
    parser.add_argument("--classes", metavar="NAME", nargs="+", help="report only these classes")
    parser.add_argument(
        "--threshold",
        metavar="T",
        type=float,
        default=SUPPRESS,
        help="the confidence threshold (default: the model's per-class thresholds)",
    )
    parser.add_argument(
        "--no-pictures", dest="pictures", action="store_false", help="write no visualizations"
    )
    parser.add_argument(
        "--labels", action="store_true", help="also write a COCO file for `train --extra`"
    )
    parser.add_argument(
        "--label-format",
        metavar="F",
        help="instead write the labels as a dataset to review, in a format of `convert`",
    )
    parser.add_argument(
        "--track", action="store_true", help="assign track ids, and count distinct objects"
    )
    arguments.add_inference_arguments(parser)
    arguments.add_config_and_device_arguments(parser)


def run(args: Namespace) -> None:
    from centernet2.api.predict import predict

    args.sources, opts = _split_overrides(args.sources)
    if args.classes:
        args.classes, trailing_opts = _split_overrides(args.classes)
        opts += trailing_opts
    opts += arguments.pop_vocabulary_opts(args)
    predict(**vars(args), opts=opts)


def _split_overrides(tokens: list[str]) -> tuple[list[str], list[str]]:
    """Split `tokens` before the first config key that follows another token."""
    first_key_index = next(
        (index for index, token in enumerate(tokens) if index and _is_config_key(token)),
        len(tokens),
    )
    return tokens[:first_key_index], tokens[first_key_index:]


def _is_config_key(token: str) -> bool:
    return (
        bool(re.fullmatch(r"(MODEL|INPUT|TEST|DATASETS|DATALOADER|SOLVER)\.[\w.]+|SEED", token))
        and not Path(token).exists()
    )
