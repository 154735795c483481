"""Detectron2 event writers for Weights & Biases and MLflow."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils.events import EventWriter, get_event_storage

from centernet2.config import flatten_config
from centernet2.errors import ConfigError
from centernet2.utils.logging import logger
from centernet2.utils.optional_imports import import_optional

_WINDOW_SIZE = 20  # As in Detectron2's writers.


class TrackerWriter(EventWriter):
    """Sends the event storage's scalars to an experiment tracker, within `track_run`.

    Its state is the id of the tracker's run, so that a resumed run continues the same curves.
    """

    name: str

    def __init__(self) -> None:
        self._library = import_optional(self.name, self.name)
        self._run_id: str | None = None
        self._last_iters: dict[str, int] = {}
        self._has_failed = False

    @contextmanager
    def track_run(self, cfg: CfgNode) -> Iterator[None]:
        """Start or resume the tracker's run, and end it as failed if the context raises.

        Raises:
            ConfigError: the tracker is unreachable, or rejects the credentials.
        """
        try:
            self._run_id = self._start_run(Path(cfg.OUTPUT_DIR).resolve().name, flatten_config(cfg))
        except Exception as error:
            raise ConfigError(f"--logger {self.name} cannot start a run: {error}") from error
        is_successful = False
        try:
            yield
            is_successful = True
        finally:
            with self._warn_on_error():
                self._end_run(is_successful)

    def write(self) -> None:
        scalars_by_iter: dict[int, dict[str, float]] = defaultdict(dict)
        latest = get_event_storage().latest_with_smoothing_hint(_WINDOW_SIZE)
        for key, (value, iteration) in latest.items():
            if iteration > self._last_iters.get(key, -1):
                scalars_by_iter[iteration][key], self._last_iters[key] = float(value), iteration
        if not self._has_failed:
            with self._warn_on_error():
                for iteration, scalars in sorted(scalars_by_iter.items()):
                    self._log_scalars(scalars, iteration)

    @contextmanager
    def _warn_on_error(self) -> Iterator[None]:
        """An outage must not end training. The libraries have already retried when they raise."""
        try:
            yield
        except Exception as error:
            self._has_failed = True
            logger.warning(f"Logging to {self.name} failed: {error}. See metrics.json instead.")

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run_id = state["run_id"]

    def _start_run(self, run_name: str, config: dict[str, Any]) -> str:
        raise NotImplementedError

    def _log_scalars(self, scalars: dict[str, float], iteration: int) -> None:
        raise NotImplementedError

    def _end_run(self, is_successful: bool) -> None:
        raise NotImplementedError


class WandbWriter(TrackerWriter):
    """Logs to the program's active `wandb` run, as in a sweep, or else to a new one."""

    name = "wandb"

    def __init__(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        super().__init__()

    def _start_run(self, run_name: str, config: dict[str, Any]) -> str:
        wandb = self._library
        self._owns_run = wandb.run is None
        self._run = wandb.run or wandb.init(
            project=os.environ.get("WANDB_PROJECT", "centernet2"),
            name=os.environ.get("WANDB_NAME", run_name),
            id=self._run_id,
            resume="allow" if self._run_id else None,
            # Its system monitor collects data on the machine, and queries cloud metadata services.
            settings=wandb.Settings(
                x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True
            ),
        )
        self._run.config.update(config, allow_val_change=True)
        # wandb drops a `step` that decreases, as it does when a killed run is resumed.
        self._run.define_metric("*", step_metric="iteration")
        return self._run.id

    def _log_scalars(self, scalars: dict[str, float], iteration: int) -> None:
        self._run.log(scalars | {"iteration": iteration})

    def _end_run(self, is_successful: bool) -> None:
        if self._owns_run:
            self._run.finish(exit_code=int(not is_successful))


class MlflowWriter(TrackerWriter):
    """Logs to a new MLflow run, which is nested if the program has an active one."""

    name = "mlflow"

    # MLflow rejects other characters, and names that are not normalized relative paths.
    _INVALID_CHARACTER = re.compile(r"[^\w\-. /]|^[./]|/(?=[./]|$)")
    _MAX_KEY_LENGTH = 250

    def __init__(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        super().__init__()

    def _start_run(self, run_name: str, config: dict[str, Any]) -> str:
        mlflow = self._library
        run = mlflow.start_run(self._run_id, run_name=run_name, nested=bool(mlflow.active_run()))
        if self._run_id is None:  # Parameters are immutable, and resuming may change the config.
            with self._warn_on_error():
                mlflow.log_params(config)
        return run.info.run_id

    def _log_scalars(self, scalars: dict[str, float], iteration: int) -> None:
        metrics = {self._escape_key(key): value for key, value in scalars.items()}
        self._library.log_metrics(metrics, step=iteration, run_id=self._run_id)

    def _escape_key(self, key: str) -> str:
        escaped = self._INVALID_CHARACTER.sub(lambda match: f"_{ord(match[0]):02X}", key)
        return escaped[: self._MAX_KEY_LENGTH].rstrip("/")

    def _end_run(self, is_successful: bool) -> None:
        self._library.end_run("FINISHED" if is_successful else "FAILED")


def build_tracker_writer(name: str) -> TrackerWriter:
    """Return the writer for the tracker `name`, "wandb" or "mlflow".

    Raises:
        ConfigError: `name` is unknown.
        InstallError: the tracker's library is not installed.
    """
    writer_classes = {writer.name: writer for writer in (WandbWriter, MlflowWriter)}
    if name not in writer_classes:
        raise ConfigError(f"`logger` must be one of {list(writer_classes)}, not {name!r}.")
    return writer_classes[name]()
