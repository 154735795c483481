"""Write and validate an LVIS challenge file. Run it again to resume after an interruption."""

from argparse import ArgumentParser, Namespace

from centernet2.cli import arguments


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_model_argument(parser)
    parser.add_argument(
        "image_info",
        metavar="IMAGE_INFO",
        help="the split's JSON file, or a name such as lvis_v1_test_dev",
    )
    parser.add_argument(
        "--images", metavar="DIR", help="the parent of test2017/ (default: near the file)"
    )
    parser.add_argument(
        "--output", metavar="PATH", required=True, help="the .json or .zip file to write"
    )
    parser.add_argument(
        "--rules",
        type=int,
        choices=(2020, 2021),
        default=2020,
        help="2020: 300 detections per image (default); 2021: 10,000 per class",
    )
    arguments.add_inference_arguments(parser)
    arguments.add_config_and_device_arguments(parser)
    arguments.add_opts_argument(parser)


def run(args: Namespace) -> None:
    from centernet2.api.submit import submit

    args.opts += arguments.pop_vocabulary_opts(args)
    submit(**vars(args))
