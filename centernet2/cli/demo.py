"""Generate a small dataset, train on it, and draw the detections. Downloads nothing."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--output", metavar="DIR", default="output/demo", help="default: %(default)s"
    )
    parser.add_argument(
        "--minutes",
        metavar="M",
        type=float,
        default=2.0,
        help="training time (default: %(default)s)",
    )


def run(args: Namespace) -> None:
    from centernet2.api.predict import predict
    from centernet2.api.train import train
    from centernet2.data.synthetic.shapes import write_shapes_dataset
    from centernet2.evaluation import format_metrics
    from centernet2.utils.output_directory import claim_new_directory

    # Once it has contents, no other demo chooses the directory. `predict` locks it again.
    with claim_new_directory(Path(args.output).expanduser(), "demo") as output:
        directory = output.path
        write_shapes_dataset(directory / "scenes")
        finished_run = train(
            directory / "scenes", "CenterNet2_demo", output=directory / "run", minutes=args.minutes
        )
    predict(finished_run, directory / "scenes" / "valid", output=directory)
    print(format_metrics(finished_run.scores))
    print(f"\nVisualizations of the detections are in {directory / 'pictures'}")
