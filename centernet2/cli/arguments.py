"""Arguments that several subcommands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from centernet2.utils.ranks import read_launcher_rank


def add_data_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        help="a dataset's directory or annotation file, or a registered name",
    )


def add_model_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run directory, a checkpoint, an export, or a name from `centernet2 models`",
    )
    add_vocabulary_argument(parser)


def add_vocabulary_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--vocabulary",
        metavar="V",
        help='for Detic, the classes to detect: "name,name", lvis, coco, all, FILE.txt or FILE.npy',
    )


def pop_vocabulary_opts(args: Namespace) -> list[str]:
    """Remove `--vocabulary` from `args`, and return the equivalent config overrides."""
    vocabulary = vars(args).pop("vocabulary")
    return [] if vocabulary is None else ["TEST.VOCABULARY", vocabulary]


def add_config_and_device_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--config", metavar="C", help="a config file or a zoo name")
    parser.add_argument(
        "--device", help="cpu, cuda, cuda:1, ... (default: the GPU if there is one)"
    )


def add_opts_argument(parser: ArgumentParser) -> None:
    parser.add_argument("opts", metavar="KEY VALUE", nargs="*", default=[], help="config overrides")


def add_inference_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--batch-size",
        metavar="N",
        type=int,
        help="images, frames or tiles per forward pass (default: by device and memory)",
    )
    parser.add_argument(
        "--tta",
        action="store_true",
        help="test-time augmentation with several sizes and flips; much slower",
    )
    parser.add_argument(
        "--tile", action="store_true", help="detect in overlapping tiles, for very large images"
    )


def add_class_mapping_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--rename",
        metavar="OLD=NEW",
        type=_parse_rename,
        action="append",
        default=[],
        help="rename a class; classes with one name are merged; can be repeated",
    )
    parser.add_argument(
        "--drop", metavar="CLASS", action="append", default=[], help="treat a class as background"
    )


def _parse_rename(text: str) -> tuple[str, str]:
    old, _, new = map(str.strip, text.rpartition("="))
    if not (old and new):
        raise ArgumentTypeError(f"'{text}' is not OLD=NEW")
    return old, new


def add_metric_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--fixed", action="store_true", help="AP-fixed: 10,000 per class, and no per-image limit"
    )
    parser.add_argument("--boundary", action="store_true", help="also compute mask Boundary AP")
    parser.add_argument(
        "--false-discovery", action="store_true", help="also compute 1 - AP at IoU 0.05 to 0.5"
    )
    parser.add_argument(
        "--crowd", action="store_true", help="CrowdHuman's AP, miss rate and Jaccard index"
    )
    parser.add_argument(
        "--fppi",
        type=float,
        default=1.0,
        help="for CrowdHuman, report the threshold at this many false positives per image",
    )


def add_json_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print only JSON")


def print_on_main_process(text: str) -> None:
    """Print `text` unless a launcher gave this process a nonzero rank."""
    if (launcher_rank := read_launcher_rank()) is None or launcher_rank.rank == 0:
        print(text)
