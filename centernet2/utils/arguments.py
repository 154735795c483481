"""Arguments that the `centernet2` command and `train_net.py` share."""

from argparse import ArgumentParser


def add_import_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="user_modules",
        metavar="MODULE",
        action="append",
        default=[],
        help="a module name or .py file that registers models, losses or datasets; can be repeated",
    )


def add_logger_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--logger", choices=["wandb", "mlflow"], help="also send the config and curves to a tracker"
    )
