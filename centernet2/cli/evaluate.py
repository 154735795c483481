"""Evaluate a model on a dataset."""

import json
from argparse import ArgumentParser, Namespace

from centernet2.cli import arguments


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_model_argument(parser)
    arguments.add_data_argument(parser)
    parser.add_argument(
        "--split",
        metavar="S",
        help="default: the validation or held-out images that MODEL was not trained on",
    )
    parser.add_argument(
        "--output", metavar="DIR", help="a directory for the detections and the report"
    )
    parser.add_argument("--resume", action="store_true", help="resume an interrupted evaluation")
    arguments.add_metric_arguments(parser)
    parser.add_argument(
        "--true-centres",
        action="store_true",
        help="for keypoint triplets: evaluate with ground-truth centers",
    )
    arguments.add_inference_arguments(parser)
    arguments.add_json_argument(parser)
    arguments.add_config_and_device_arguments(parser)
    arguments.add_opts_argument(parser)


def run(args: Namespace) -> None:
    from centernet2.api.evaluate import evaluate
    from centernet2.evaluation import format_metrics

    args.opts += arguments.pop_vocabulary_opts(args)
    format_output = json.dumps if vars(args).pop("json") else format_metrics
    arguments.print_on_main_process(format_output(evaluate(**vars(args))))
