"""Count a dataset's images and boxes, and list its errors and unused files."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from typing import Any

from tabulate import tabulate

from centernet2.cli import arguments
from centernet2.errors import format_truncated_list

_MAX_UNGROUPED_WARNINGS = 10


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_data_argument(parser)
    arguments.add_class_mapping_arguments(parser)
    add_exif_argument(parser)
    parser.add_argument(
        "--sheet",
        metavar="FILE",
        help="the image file for a grid of annotated samples (default, unless --json: in runs/)",
    )
    arguments.add_json_argument(parser)


def add_exif_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--exif",
        choices=["auto", "apply", "ignore"],
        default="auto",
        help="whether the annotations follow the images' EXIF rotation (default: infer it)",
    )


def run(args: Namespace) -> None:
    from centernet2.api.check import check
    from centernet2.engine.splits import get_dataset_name

    default_grid_path = None if args.json else f"runs/{get_dataset_name(args.data)}-samples.jpg"
    report = check(
        args.data,
        rename=dict(args.rename),
        drop=args.drop,
        exif=args.exif,
        sheet=args.sheet or default_grid_path,
    )
    print(json.dumps(report) if args.json else _format_report(report))
    if any(issue["fatal"] for issue in report["problems"]):
        sys.exit(1)


def _format_report(report: dict[str, Any]) -> str:
    splits = report["splits"].values()
    rows = [[key, *(split[key] for split in splits), ""] for key in ("images", "boxes")]
    for name in next(iter(splits))["classes"]:
        sizes = " / ".join(f"{size:.0f}" for size in report["sizes"].get(name, ()))
        rows.append([f"- {name}", *(split["classes"][name] for split in splits), sizes])
    if any(report["ignore_regions"].values()):
        rows.append(["ignore regions", *report["ignore_regions"].values(), ""])
    table = tabulate(rows, ["", *report["splits"], "pixels (5% / median / 95%)"])
    issue_lines = _format_issues(report["problems"]) or ["No problems."]
    return "\n".join([table, "", *report["notes"], *issue_lines])


def _format_issues(issues: list[dict[str, Any]]) -> list[str]:
    """Format warnings, then errors. Many equal warnings in one directory share a line."""
    groups = defaultdict(list)
    for issue in issues:
        if not issue["fatal"]:
            groups[os.path.dirname(issue["file"]), issue["message"]].append(issue["file"])
    lines = []
    for (directory, message), files in groups.items():
        if len(files) > _MAX_UNGROUPED_WARNINGS:
            names = format_truncated_list([os.path.basename(file) for file in files])
            files = [f"{len(files)} files in {directory or os.curdir} ({names})"]
        lines += [f"note: {file}: {message}" for file in files]
    return lines + [f"error: {e['file']}: {e['message']}" for e in issues if e["fatal"]]
