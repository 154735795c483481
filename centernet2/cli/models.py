"""List the pretrained models that MODEL and --weights accept by name."""

import json
from argparse import ArgumentParser, Namespace

from centernet2.cli import arguments


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_json_argument(parser)


def run(args: Namespace) -> None:
    from tabulate import tabulate

    from centernet2.checkpoint.download import get_cache_path, get_checkpoint_url
    from centernet2.checkpoint.published import PUBLISHED_MODELS

    rows = [
        {
            "name": name,
            "metric": model.metric,
            "value": model.value,
            "cached": get_cache_path(name).is_file(),
            "url": get_checkpoint_url(name),
        }
        for name, model in PUBLISHED_MODELS.items()
    ]
    cells = [[row["name"], row["value"], row["metric"], row["cached"] or ""] for row in rows]
    table = tabulate(cells, ["Name", "Authors' result", "", "Cached"], floatfmt=".1f")
    print(json.dumps(rows) if args.json else table)
