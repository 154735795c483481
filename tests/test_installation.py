"""Installing Detectron2, creating the virtual environment, and importing the package."""

import importlib.metadata
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from centernet2 import patches

TOOLS_DIRECTORY = Path(__file__).parents[1] / "tools"
PYTHON_VERSION = "{}.{}".format(*sys.version_info)

requires_installer_build = pytest.mark.skipif(
    not any(
        distribution.version.endswith("+uncompiled")
        for distribution in importlib.metadata.distributions(name="detectron2")
    ),
    reason="Detectron2 was not installed by centernet2-install-detectron2",
)


def run_python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def create_venv(directory):
    command = ["sh", TOOLS_DIRECTORY / "create_venv.sh", PYTHON_VERSION, sys.executable]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


@requires_installer_build
def test_detectron2_imports_before_centernet2():
    result = run_python("""if True:
        from detectron2 import model_zoo
        from detectron2.data import DatasetCatalog
        from detectron2.modeling import META_ARCH_REGISTRY
        import centernet2

        assert "CenterNetDetector" in META_ARCH_REGISTRY and "objects365_train" in DatasetCatalog
        cfg = model_zoo.get_config("COCO-Detection/retinanet_R_50_FPN_1x.yaml")
        assert cfg.MODEL.META_ARCHITECTURE == "RetinaNet"
    """)
    assert result.returncode == 0, result.stderr


def test_builtin_coco_evaluator_works_without_compiled_extension(scenes, tmp_path):
    from detectron2.data import DatasetCatalog, MetadataCatalog
    from detectron2.data.datasets import register_coco_instances
    from detectron2.data.detection_utils import annotations_to_instances
    from detectron2.evaluation import COCOEvaluator

    name, image_directory = "stock_evaluator_scenes", scenes / "valid"
    register_coco_instances(name, {}, image_directory / "_annotations.coco.json", image_directory)
    try:
        evaluator = COCOEvaluator(name, tasks=["bbox"], output_dir=str(tmp_path))
        evaluator.reset()
        for record in DatasetCatalog.get(name):
            image_size = record["height"], record["width"]
            instances = annotations_to_instances(record["annotations"], image_size, "bitmask")
            instances.pred_boxes, instances.pred_classes = instances.gt_boxes, instances.gt_classes
            instances.scores = torch.ones(len(instances))
            evaluator.process([record], [{"instances": instances}])
        assert evaluator.evaluate()["bbox"]["AP"] == pytest.approx(100)
    finally:
        DatasetCatalog.remove(name)
        MetadataCatalog.remove(name)


def test_cli_process_defers_torch_but_has_every_export():
    result = run_python("""if True:
        import sys
        sys.argv = ["centernet2", "--help"]
        import centernet2.cli

        assert "torch" not in sys.modules
        assert set(centernet2.__all__) <= set(dir(centernet2))
        for name in centernet2.__all__:
            assert getattr(centernet2, name).__name__.endswith(name)
        assert not hasattr(centernet2, "undefined_name")
    """)
    assert result.returncode == 0, result.stderr


def test_import_without_torchscript_restores_torch_jit(tmp_path, monkeypatch):
    (tmp_path / "scripted_module.py").write_text("import torch\nresult = torch.jit.script(len)")
    monkeypatch.syspath_prepend(tmp_path)
    original = getattr(torch.jit, "script", None)
    patches.import_without_torchscript("scripted_module")
    assert sys.modules.pop("scripted_module").result is len
    assert getattr(torch.jit, "script", None) is original


def test_installer_rejects_checksum_mismatch_before_extracting(tmp_path):
    pytest.importorskip("rattler")
    installer = runpy.run_path(str(TOOLS_DIRECTORY / "install_detectron2.py"))
    (archive_path := tmp_path / "detectron2.conda").write_bytes(b"truncated download")
    with pytest.raises(installer["SourceError"], match="expected " + installer["RELEASE_SHA256"]):
        installer["extract_release"](archive_path, tmp_path / "project")
    assert list(tmp_path.iterdir()) == [archive_path]


def test_installer_rejects_directory_that_is_not_a_checkout(tmp_path):
    command = [sys.executable, TOOLS_DIRECTORY / "install_detectron2.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: '{tmp_path}' is not 0.6, main, or")


def test_create_venv_replaces_conda_environment_of_previous_release(tmp_path):
    (tmp_path / ".venv/conda-meta").mkdir(parents=True)
    result = create_venv(tmp_path)
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / ".venv/conda-meta").exists()
    assert f"version = {PYTHON_VERSION}." in (tmp_path / ".venv/pyvenv.cfg").read_text()


def test_create_venv_keeps_environment_that_user_created(tmp_path):
    (tmp_path / ".venv").mkdir()
    (config_path := tmp_path / ".venv/pyvenv.cfg").write_text("home = /usr/bin")
    result = create_venv(tmp_path)
    assert result.returncode == 1 and "not created by make" in result.stderr
    assert config_path.read_text() == "home = /usr/bin"
