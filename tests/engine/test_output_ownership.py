"""Each command owns its output, replaces no other file, and resumes after an interruption."""

import json
import os
import signal
import subprocess
import sys
import zipfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
from config_opts import TINY_BACKBONE
from fake_detector import read_tree
from processes import run_on_two_ranks
from small_models import build_small_detector

import centernet2
from centernet2 import Detector, model_zoo
from centernet2.api import train_net
from centernet2.api.run_directory import claim_run_directory
from centernet2.classes import Classes
from centernet2.data.load import load_dataset
from centernet2.errors import ConfigError, DataError
from centernet2.utils.output_directory import (
    claim_directory,
    claim_file,
    claim_new_directory,
    stage_files,
)

TRAIN_OPTS = [*TINY_BACKBONE, "SOLVER.MAX_ITER", 1, "SOLVER.IMS_PER_BATCH", 2]


@pytest.fixture(scope="module")
def detector(scenes):
    detector = build_small_detector("CenterNet2")
    classes = load_dataset(scenes).splits["valid"].classes
    detector.classes = Classes(classes.names[:3], classes.ids[:3])
    return detector


def train(data, output, **kwargs):
    return centernet2.train(data, "CenterNet2_demo", output=output, opts=TRAIN_OPTS, **kwargs)


def test_concurrent_commands_get_distinct_default_directories(tmp_path):
    barrier = Barrier(8, timeout=30)

    def claim(_):
        barrier.wait()
        with claim_new_directory(tmp_path / "predictions", "predict") as output:
            barrier.wait()  # All directories are still empty.
            return output.path

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(claim, range(8)))) == 8
    assert not read_tree(tmp_path)


def test_every_command_rejects_a_locked_output(detector, scenes, tmp_path):
    annotations = scenes / "valid/_annotations.coco.json"
    commands = [
        lambda: train(scenes, tmp_path),
        lambda: centernet2.evaluate(detector, scenes, output=tmp_path),
        lambda: centernet2.predict(detector, scenes, output=tmp_path),
        lambda: centernet2.convert(scenes, output=tmp_path),
        lambda: centernet2.export(detector, output=tmp_path / "a.onnx"),
        lambda: centernet2.submit(detector, annotations, output=tmp_path / "a.onnx"),
    ]
    with claim_directory(tmp_path, "train"), claim_file(tmp_path / "a.onnx"):
        for command in commands:
            with pytest.raises(ConfigError, match="in use by another running command"):
                command()
    assert not list(tmp_path.iterdir())


def test_lock_of_a_killed_process_does_not_block(tmp_path):
    program = "import filelock, os, sys; (lock := filelock.FileLock(sys.argv[1])).acquire(); "
    command = [sys.executable, "-c", program + "os.kill(os.getpid(), 9)"]
    process = subprocess.run([*command, tmp_path / ".centernet2.lock"])
    assert process.returncode == -signal.SIGKILL and list(tmp_path.iterdir())
    with claim_new_directory(tmp_path, "predict") as output:
        assert output.path == tmp_path
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["config.yaml", "report.html", "metrics.json"])
def test_train_does_not_overwrite_user_files(name, scenes, tmp_path):
    (tmp_path / name).write_text("user content")
    with pytest.raises(ConfigError, match=f"contains {name}, which `train` would overwrite"):
        train(scenes, tmp_path)
    assert read_tree(tmp_path) == {name: b"user content"}


def test_failed_train_leaves_no_directory(tmp_path):
    with pytest.raises(DataError):
        train(tmp_path / "missing", tmp_path / "runs/a")
    assert not list(tmp_path.iterdir())


def test_train_resume_requires_a_run(scenes, tmp_path):
    with pytest.raises(ConfigError, match=r"no run to resume in .*typo"):
        train(scenes, tmp_path / "typo", resume=True)
    # A run that ended before its first checkpoint starts again.
    with claim_run_directory(tmp_path, resume=False):
        (tmp_path / "config.yaml").write_text("first attempt")
    with claim_run_directory(tmp_path, resume=True, require_run=True) as directory:
        assert directory == tmp_path


def test_run_files_survive_eval_and_resume(detector, scenes, tmp_path):
    run_on_two_ranks(
        "train", scenes, "--config", "CenterNet2_demo", "--output", tmp_path, *TRAIN_OPTS
    )
    expected = read_tree(tmp_path)
    assert {name for name in expected if name.startswith(".")} == {".centernet2.json"}
    with pytest.raises(ConfigError, match=r"contains report\.html, which `eval` would overwrite"):
        centernet2.evaluate(detector, scenes, output=tmp_path)
    assert read_tree(tmp_path) == expected
    (tmp_path / "config.yaml").write_text("edited")
    with pytest.raises(ConfigError, match=r"contains config\.yaml"):
        train(scenes, tmp_path, resume=True)


def test_train_net_evaluates_repeatedly_in_a_run_directory(detector, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(Detector, "load", lambda *_: detector)
    (scores_path := tmp_path / "inference/scenes/scores.json").parent.mkdir(parents=True)
    cfg = model_zoo.get_config("CenterNet2_demo", ["OUTPUT_DIR", tmp_path])
    args = Namespace(resume=False, data=scenes, config_file=None, opts=[])
    for _ in range(2):
        scores_path.write_text("from validation during training")
        train_net._run_evaluation(cfg, args)
        assert "bbox" in json.loads(scores_path.read_text())
    with claim_run_directory(tmp_path, resume=False), pytest.raises(ConfigError, match="in use"):
        train_net._run_evaluation(cfg, args)


def test_eval_replaces_only_its_unmodified_files(detector, scenes, tmp_path):
    for _ in range(2):
        centernet2.evaluate(detector, scenes, output=tmp_path)
    (tmp_path / "scores.json").write_text("edited")
    with pytest.raises(ConfigError, match=r"contains scores\.json"):
        centernet2.evaluate(detector, scenes, output=tmp_path)


@pytest.mark.parametrize("has_output", [True, False])
def test_eval_resumes_to_the_same_results(has_output, detector, scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("CENTERNET2_CACHE", str(tmp_path / "cache"))

    def evaluate(name, **kwargs):
        output = tmp_path / name if has_output else None
        return centernet2.evaluate(detector, scenes, output=output, **kwargs)

    expected, images, detect_all = evaluate("expected"), [], Detector.detect_all

    def count_image(image):
        images.append(image)
        if len(images) == 4:
            raise RuntimeError("model error")
        return image

    monkeypatch.setattr(
        Detector,
        "detect_all",
        lambda self, images, **kwargs: detect_all(self, map(count_image, images), **kwargs),
    )
    with pytest.raises(RuntimeError, match="model error"):
        evaluate("actual")
    (cache_path,) = tmp_path.rglob("results.jsonl")
    assert all(map(json.loads, lines := cache_path.read_text().splitlines())) and len(lines) == 3
    if has_output:
        with pytest.raises(ConfigError, match="Pass --resume"):
            evaluate("actual")
        with pytest.raises(ConfigError, match="other weights, config"):
            evaluate("actual", resume=True, tta=True)
    assert evaluate("actual", resume=True) == expected and len(images) == 4 + 2
    assert read_tree(tmp_path / "actual") == read_tree(tmp_path / "expected")
    assert not list(tmp_path.rglob("*.progress"))


def test_submit_writes_a_zip_archive(detector, scenes, tmp_path):
    for name in ("entry.json", "entry.zip"):
        centernet2.submit(detector, scenes / "valid/_annotations.coco.json", output=tmp_path / name)
    with zipfile.ZipFile(tmp_path / "entry.zip") as archive:
        assert archive.namelist() == ["entry.json"]
        assert archive.read("entry.json") == (tmp_path / "entry.json").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["entry.json", "entry.zip"]


def test_repeated_convert_completes_its_output_and_replaces_nothing(scenes, tmp_path):
    expected = read_tree(centernet2.convert(scenes, output=tmp_path / "out"))
    (tmp_path / "out/valid").rename(tmp_path / "out/.convert.partial")
    assert read_tree(centernet2.convert(scenes, output=tmp_path / "out")) == expected
    (edited := tmp_path / "out/valid/_annotations.coco.json").write_text("edited")
    with pytest.raises(ConfigError, match="new or empty directory"):
        centernet2.convert(scenes, output=tmp_path / "out")
    assert edited.read_text() == "edited"


def test_interrupted_replacement_of_two_files_is_completed(tmp_path, monkeypatch):
    path, suffixes, replace = tmp_path / "a.xml", (".xml", ".bin"), Path.replace

    def fail_on_xml(source, destination):
        if destination.suffix == ".xml":
            raise KeyboardInterrupt
        replace(source, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", fail_on_xml)
        with stage_files(path, suffixes) as temporary_path:
            for suffix in suffixes:
                temporary_path.with_suffix(suffix).write_text(suffix)
    with pytest.raises(ZeroDivisionError), stage_files(path, suffixes):
        raise ZeroDivisionError
    assert read_tree(tmp_path) == {"a.xml": b".xml", "a.bin": b".bin"}
