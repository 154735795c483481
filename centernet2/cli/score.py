"""Evaluate a COCO, LVIS or CrowdHuman results file. The images are not needed."""

import json
from argparse import ArgumentParser, Namespace

from centernet2.cli import arguments


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("annotations", metavar="ANNOTATIONS", help="a COCO, LVIS or .odgt file")
    parser.add_argument("results", metavar="RESULTS", help="a JSON list of detections, or .odgt")
    arguments.add_metric_arguments(parser)
    parser.add_argument("--visible", action="store_true", help="use .odgt's visible boxes")
    parser.add_argument("--plot", metavar="FILE", help="plot the miss rate against FPPI")
    arguments.add_json_argument(parser)


def run(args: Namespace) -> None:
    from centernet2.evaluation import format_metrics, score

    format_output = json.dumps if vars(args).pop("json") else format_metrics
    print(format_output(score(**vars(args))))
