"""Write a dataset in another annotation format."""

from argparse import ArgumentParser, Namespace

from centernet2.cli import arguments
from centernet2.cli.check import add_exif_argument


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_data_argument(parser)
    parser.add_argument(
        "--format", default="coco", help="coco (default), yolo, voc, cvat or label-studio"
    )
    parser.add_argument("--output", metavar="DIR", required=True, help="a new or empty directory")
    arguments.add_class_mapping_arguments(parser)
    add_exif_argument(parser)


def run(args: Namespace) -> None:
    from centernet2.api.convert import convert

    convert(
        args.data,
        output=args.output,
        format=args.format,
        rename=dict(args.rename),
        drop=args.drop,
        exif=args.exif,
    )
