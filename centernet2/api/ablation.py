"""Training variants of a config under several seeds, for the scripts in `projects`."""

import json
import multiprocessing
import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from centernet2.api.train import Run, train
from centernet2.config import Opts
from centernet2.data.formats import parse_dataset
from centernet2.errors import ConfigError, DataError, exit_on_error
from centernet2.evaluation.coco import Metrics

MetricFn = Callable[[Run, str], Metrics]
"""Maps a finished run and its dataset to metrics by name. It must be picklable."""


def get_box_metrics(run: Run, data: str) -> Metrics:
    """Return the validation box metrics of `run`. This is the default `MetricFn`."""
    return run.scores["bbox"]


def run_ablation(
    description: str,
    variants: Mapping[str, Opts],
    tables: Sequence[Sequence[str]],
    *,
    config: str | None,
    output: str,
    metric_fn: MetricFn = get_box_metrics,
) -> None:
    """Read the command line, train each variant, and print mean ± standard deviation.

    Args:
        description: the command's help text.
        variants: config overrides by variant name.
        tables: the metric names of each table to print.
        config, output: the defaults of `--config` and `--output`.
        metric_fn: computes the metrics of a run.
    """
    parser = ArgumentParser(
        description=description, epilog="Finished runs are kept, and unfinished ones resumed."
    )
    parser.add_argument("data", help="a dataset with a validation split")
    parser.add_argument("--config", default=config)
    parser.add_argument("--epochs", type=float, default=12)
    parser.add_argument("--only", default=",".join(variants), help="a subset of %(default)s")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="the number of parallel runs")
    parser.add_argument("--output", type=Path, default=Path(output))
    parser.add_argument("opts", metavar="KEY VALUE", nargs="*", default=[])
    args = parser.parse_intermixed_args()
    names = args.only.split(",")
    if not set(names) <= variants.keys() or min(args.seeds, args.jobs) < 1:
        parser.error(
            f"--only takes a subset of {','.join(variants)}; --seeds and --jobs must be > 0"
        )

    jobs = [(name, variants[name], seed) for seed in range(1, args.seeds + 1) for name in names]
    with exit_on_error():
        if len(parse_dataset(args.data).get_training_split_names()) < 2:
            raise DataError(f"{args.data} has no validation split.")
        runs = _run_in_parallel(partial(_run_variant, args, metric_fn), jobs, args.jobs)
    for columns in tables:
        rows = [
            [
                name,
                *(
                    _format_mean_std([run.get(key) for run in runs[index :: len(names)]])
                    for key in columns
                ),
            ]
            for index, name in enumerate(names)
        ]
        print(tabulate(rows, ["", *columns], "github", disable_numparse=True), end="\n\n")


def _run_in_parallel(
    job: Callable[..., Metrics], arguments: Sequence[Any], num_workers: int
) -> list[Metrics]:
    num_threads = max(torch.get_num_threads() // num_workers, 1)
    context = multiprocessing.get_context("spawn")
    futures: list[Future[Metrics]] = []
    with ProcessPoolExecutor(num_workers, context, torch.set_num_threads, (num_threads,)) as pool:
        for job_arguments in arguments:
            # A queued job cannot be canceled, and would still run after an error or Ctrl-C.
            running = [future for future in futures if not future.done()]
            if len(running) >= num_workers:
                wait(running, return_when=FIRST_COMPLETED)
            if any(future.done() and future.exception() for future in futures):
                break
            futures.append(pool.submit(job, *job_arguments))
    return [future.result() for future in futures]


def _run_variant(
    args: Namespace, metric_fn: MetricFn, name: str, variant: Opts, seed: int
) -> Metrics:
    directory = args.output / f"{name}-{seed}"
    state_path = directory / "study.json"
    run_arguments = [str(Path(args.data).resolve()), args.config, args.epochs, args.opts]
    has_started = state_path.is_file() and any(directory.glob("model_*.pth"))
    state: Any = json.loads(state_path.read_text()) if has_started else {"recipe": run_arguments}
    if state["recipe"] != run_arguments:
        raise ConfigError(f"{directory} has other data or overrides. Choose another --output.")
    if "figures" not in state:
        directory.mkdir(parents=True, exist_ok=True)
        state_path.write_text(json.dumps(state))
        # One evaluation, at the end, so that no checkpoint is selected on the reported split.
        opts = [*variant, "SEED", seed, "TEST.EVALUATIONS", 1, *args.opts]
        run = train(
            args.data,
            args.config,
            output=directory,
            epochs=args.epochs,
            resume=has_started,
            opts=opts,
        )
        state["figures"] = metric_fn(run, args.data)
        state_path.write_text(json.dumps(state))
    return state["figures"]


def _format_mean_std(values: list[Any]) -> str:
    if None in values:
        return ""
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{deviation}"
