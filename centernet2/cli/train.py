"""Train or fine-tune a model on a custom dataset."""

from argparse import ArgumentParser, Namespace

from centernet2._environment import STARTED
from centernet2.cli import arguments
from centernet2.utils.arguments import add_logger_argument


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_data_argument(parser)
    arguments.add_config_and_device_arguments(parser)
    parser.add_argument(
        "--extra",
        metavar="DATA",
        action="append",
        default=[],
        help="another training dataset, such as `predict --labels` output; can be repeated",
    )
    parser.add_argument(
        "--image-labels",
        metavar="DIR",
        action="append",
        default=[],
        help="images without boxes, in one subdirectory per class; can be repeated",
    )
    parser.add_argument("--weights", metavar="MODEL", help="a pretrained model to fine-tune")
    parser.add_argument("--output", metavar="RUN", help="the run directory (default: in runs/)")
    duration = parser.add_mutually_exclusive_group()
    duration.add_argument("--epochs", metavar="N", type=float, help="the number of epochs")
    duration.add_argument("--minutes", metavar="M", type=float, help="the command's time limit")
    parser.add_argument(
        "--patience",
        metavar="N",
        type=int,
        help="stop early after N evaluations without a higher AP",
    )
    arguments.add_class_mapping_arguments(parser)
    parser.add_argument("--resume", action="store_true", help="resume an interrupted run")
    add_logger_argument(parser)
    arguments.add_opts_argument(parser)


def run(args: Namespace) -> None:
    from centernet2.api.train import train
    from centernet2.evaluation import format_metrics

    args.rename = dict(args.rename)
    finished_run = train(**vars(args), started=STARTED)
    arguments.print_on_main_process(format_metrics(finished_run.scores))
