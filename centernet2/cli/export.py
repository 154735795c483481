"""Export a self-contained ONNX or OpenVINO model, and verify it."""

from argparse import ArgumentParser, Namespace

from centernet2.cli import arguments


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run directory, a checkpoint, or a name from `centernet2 models`",
    )
    arguments.add_vocabulary_argument(parser)
    parser.add_argument(
        "--format", choices=("onnx", "openvino"), help="default: from PATH's suffix, else onnx"
    )
    parser.add_argument(
        "--int8",
        metavar="DATA",
        help="quantize to INT8, calibrating on this dataset, and lose at most 1 AP on it",
    )
    parser.add_argument(
        "--output", metavar="PATH", required=True, help="an .onnx file, an .xml file or a directory"
    )
    arguments.add_config_and_device_arguments(parser)
    arguments.add_opts_argument(parser)


def run(args: Namespace) -> None:
    from centernet2.api.export import export

    args.opts += arguments.pop_vocabulary_opts(args)
    export(**vars(args))
