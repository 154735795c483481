"""`--import`, `train(hooks=...)` and `--logger`."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
from config_opts import TINY_RUN
from detectron2.engine import HookBase
from processes import run_program

import centernet2
from centernet2 import cli
from centernet2.engine import trackers
from centernet2.errors import ConfigError, InstallError

PLUGIN = """
from detectron2.modeling import ROI_HEADS_REGISTRY
from centernet2.modeling import CustomCascadeROIHeads
import sibling_module

@ROI_HEADS_REGISTRY.register()
class PluginHeads(CustomCascadeROIHeads): ...
"""


def test_import_registers_classes_for_each_entry_point(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sibling_module.py").touch()
    # The standard library's module of this name is already imported.
    # In the working directory it would break the start of the fork server.
    (tmp_path / "modules").mkdir()
    (tmp_path / "modules/sibling_module.py").touch()
    for name in ("plugin.py", "modules/json.py"):
        (tmp_path / name).write_text(PLUGIN)
    opts = [*TINY_RUN, "SOLVER.MAX_ITER", 1, "MODEL.ROI_HEADS.NAME", "PluginHeads"]
    command = ["train", scenes, "--config", "CenterNet2_demo", "--output", "run", *opts]
    assert run_program(*command, "--import", "plugin", "--import", "plugin.py").returncode == 0

    result = run_program("predict", "run", scenes / "valid/0000.png")
    assert result.returncode == 1 and re.search("PluginHeads.*--import", result.stderr)

    command = ["--config-file", "run/config.yaml", "--data", scenes, "--eval-only"]
    command += ["--import", tmp_path / "modules/json.py"]
    command += ["MODEL.WEIGHTS", "run", "OUTPUT_DIR", "scores"]
    result = run_program(*command, program="from centernet2.api.train_net import main; main()")
    assert result.returncode == 0 and list(tmp_path.glob("scores/inference/*/scores.json"))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("absent.py", "the file does not exist"),
        ("absent_module", "No module named 'absent_module'"),
        ("raising.py", r"ZeroDivisionError.*raising\.py, line 2"),
        ("invalid.py", r"SyntaxError.*invalid\.py, line 1"),
    ],
)
def test_failed_import_prints_its_cause(module, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "raising.py").write_text("\n1 / 0")
    (tmp_path / "invalid.py").write_text("def")
    with pytest.raises(SystemExit, match="1"):
        cli.main(["score", "a", "b", "--import", module])
    assert re.fullmatch(f"error: --import {module}: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_every_command_has_import(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    assert "--import MODULE" in capsys.readouterr().out


def train(scenes, output_directory, **kwargs):
    opts = [*TINY_RUN, "SOLVER.MAX_ITER", 2]
    return centernet2.train(scenes, "CenterNet2_demo", output=output_directory, opts=opts, **kwargs)


def test_scalars_of_hooks_reach_the_writers(scenes, tmp_path):
    class ScalarHook(HookBase):
        def after_step(self):
            self.trainer.storage.put_scalar("step", self.trainer.iter, smoothing_hint=False)

        def after_train(self):
            self.trainer.storage.put_scalar("final", 7)

    train(scenes, tmp_path, hooks=[ScalarHook()])
    rows = list(map(json.loads, (tmp_path / "metrics.json").read_text().splitlines()))
    assert [(row.get("step"), row.get("final")) for row in rows] == [(1, None), (None, 7)]


def test_invalid_hooks_and_logger_raise_before_creating_the_run(scenes, tmp_path, monkeypatch):
    for kwargs in ({"hooks": [HookBase]}, {"hooks": HookBase()}, {"logger": "comet"}):
        with pytest.raises(ConfigError, match=next(iter(kwargs))):
            train(scenes, tmp_path / "run", **kwargs)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(InstallError, match=r"\.\[mlflow\]"):
        train(scenes, tmp_path / "run", logger="mlflow")
    assert not list(tmp_path.iterdir())


def test_tracker_outage_does_not_end_training(scenes, tmp_path, monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise ConnectionError("unreachable")

    client = SimpleNamespace(
        active_run=lambda: None,
        start_run=lambda *args, **kwargs: SimpleNamespace(info=SimpleNamespace(run_id="1")),
        log_params=lambda params: None,
        log_metrics=raise_connection_error,
        end_run=raise_connection_error,
    )
    monkeypatch.setattr(trackers, "import_optional", lambda name, extra: client)
    assert train(scenes, tmp_path / "a", logger="mlflow").scores
    assert "Logging to mlflow failed: unreachable" in (tmp_path / "a/log.txt").read_text()
    client.start_run = raise_connection_error
    with pytest.raises(ConfigError, match="cannot start a run: unreachable"):
        train(scenes, tmp_path / "b", logger="mlflow")


TRAIN_AND_RESUME = """
import json, os, sys
from centernet2.cli import main

assert "timm" in sys.modules and not {"wandb", "mlflow"} & sys.modules.keys()
main([*sys.argv[1:], "SOLVER.MAX_ITER", "1"])
main([*sys.argv[1:], "--resume", "SOLVER.MAX_ITER", "3"])
"""


def train_with_tracker(name, scenes, program, environment):
    command = ["train", scenes, "--config", "CenterNet2_demo", "--output", "cells", *TINY_RUN]
    command += ["--logger", name, "--rename", "disc=C++ (猫)/../"]
    result = run_program(*command, program=TRAIN_AND_RESUME + program, environment=environment)
    assert result.returncode == 0 and "Logging to" not in result.stderr
    return result.stdout.splitlines()[-1]


READ_MLFLOW_RUN = """
import mlflow

assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
client = mlflow.MlflowClient()
(run,) = client.search_runs(["0"])
steps = [item.step for item in client.get_metric_history(run.info.run_id, "total_loss")]
print(json.dumps([run.info.run_name, run.info.status, steps, run.data.params, run.data.metrics]))
"""


def test_mlflow_receives_one_run_across_resuming(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}
    output = train_with_tracker("mlflow", scenes, READ_MLFLOW_RUN, environment)
    name, status, steps, params, metrics = json.loads(output)
    assert (name, status, steps, params["INPUT.TRAIN_SIZE"]) == ("cells", "FINISHED", [0, 2], "64")
    assert {"bbox/AP", "lr", "bbox/AP-C_2B_2B _28猫_29_2F.._2F"} <= metrics.keys()


def test_wandb_receives_one_run_across_resuming(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directories = ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")
    environment = dict.fromkeys(directories, tmp_path) | {"WANDB_MODE": "offline"}
    program = "import wandb; wandb.teardown(); print(wandb.env.error_reporting_enabled())"
    assert train_with_tracker("wandb", scenes, program, environment) == "False"
    paths = list(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert len({path.name for path in paths}) == 1  # The name contains the id.
    records = b"".join(path.read_bytes() for path in paths)
    assert all(key in records for key in (b"total_loss", b"bbox/AP50", b"INPUT.TRAIN_SIZE"))
