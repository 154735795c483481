"""Average the weights of several checkpoints of one model."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help="run directories or checkpoints")
    parser.add_argument("--output", metavar="PATH", required=True, help="a new .pth file")
    parser.add_argument("--config", metavar="C", help="for checkpoints that store no config")


def run(args: Namespace) -> None:
    from centernet2.api.average import average

    average(**vars(args))
