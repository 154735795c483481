"""Install Detectron2 into this Python environment, without its compiled extension.

Detectron2 publishes no wheel, and compiled builds are tied to one PyTorch release. centernet2 uses
only its Python code. This command replaces any Detectron2 that is already installed.
"""

# This module is outside the centernet2 package, because importing that requires Detectron2.

import argparse
import asyncio
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Only the Python files are used, so one build serves every platform and Python version.
RELEASE_ARCHIVE = "linux-64/detectron2-0.6-cpu_py312hb2e3543_17.conda"
RELEASE_SHA256 = "dd36f23f76022c9167b60bd8660d040a84f27f6782fdfb24359fad468b661583"
MAIN_REPOSITORY = "https://github.com/facebookresearch/detectron2"
MAIN_COMMIT = "02b5c4e295e990042a714712c21dc79b731e8833"

# Directories of a checkout that Detectron2's setup.py installs inside the package.
CHECKOUT_DIRECTORIES = {
    "detectron2": ".",
    "configs": "model_zoo/configs",
    "projects/DeepLab/deeplab": "projects/deeplab",
    "projects/Panoptic-DeepLab/panoptic_deeplab": "projects/panoptic_deeplab",
    "projects/PointRend/point_rend": "projects/point_rend",
}

# The upper bounds are Detectron2's.
PYPROJECT = """\
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "detectron2"
version = "0.6+uncompiled"
license = "Apache-2.0"
dependencies = [
    "black", "cloudpickle", "fvcore>=0.1.5,<0.1.6", "hydra-core>=1.1", "iopath>=0.1.7,<0.1.10",
    "matplotlib", "omegaconf>=2.1,<2.4", "packaging", "pillow", "pycocotools", "tabulate",
    "tensorboard", "termcolor", "tqdm", "yacs",
]

[tool.setuptools]
packages.find.include = ["detectron2*"]
package-data."*" = ["*.yaml"]
"""

IMPORT_FVCORE = """
# Added by centernet2: importing fvcore.nn calls torch.jit.script, which PyTorch 2.16 removed.
from unittest.mock import patch as _patch

with _patch("torch.jit.script", lambda function: function, create=True):
    import fvcore.nn as _fvcore_nn
"""

MISSING_EXTENSION = '''\
"""Added by centernet2: a placeholder for detectron2._C."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    raise ImportError(f"detectron2._C.{name} requires a Detectron2 that is compiled from source.")
'''

# (glob within the package, regular expression, replacement). Some apply only to 0.6.
SOURCE_PATCHES = (
    # PyTorch 2.16 removed torch.jit.script.
    ("__init__.py", r"\Z", IMPORT_FVCORE),
    ("modeling/box_regression.py", r"^@torch\.jit\.script\n", ""),
    # Setuptools 82 removed pkg_resources.
    ("model_zoo/model_zoo.py", r"^import pkg_resources\n", ""),
    (
        "model_zoo/model_zoo.py",
        r'pkg_resources\.resource_filename\(\s*"detectron2\.model_zoo"',
        "os.path.join(os.path.dirname(__file__)",
    ),
    # 0.6 imports the extension unconditionally.
    (
        "layers/*.py",
        r"^from detectron2 import _C$",
        "from detectron2 import _missing_extension as _C",
    ),
    (
        "evaluation/coco_evaluation.py",
        r"^from detectron2\.evaluation\.fast_eval_api import COCOeval_opt$",
        "from pycocotools.cocoeval import COCOeval as COCOeval_opt",
    ),
)


class SourceError(Exception):
    """Detectron2's source code cannot be obtained, or fails verification."""


def download_release(archive_path: Path) -> None:
    """Download `RELEASE_ARCHIVE` from conda-forge to `archive_path`."""
    from rattler import Channel, Client
    from rattler.package_streaming import download_to_path

    url = Channel("conda-forge").base_url + RELEASE_ARCHIVE
    try:
        asyncio.run(download_to_path(Client.default_client(), url, archive_path))
    except Exception as error:  # Rattler's exceptions have no common base class.
        raise SourceError(f"Cannot download {url}: {error}") from error


def extract_release(archive_path: Path, project_directory: Path) -> None:
    """Verify a conda archive, then copy its package and license into `project_directory`."""
    from rattler.package_streaming import extract

    checksum = hashlib.sha256(archive_path.read_bytes()).hexdigest()
    if checksum != RELEASE_SHA256:
        raise SourceError(f"{archive_path.name} has SHA-256 {checksum}; expected {RELEASE_SHA256}.")
    extract(archive_path, prefix := archive_path.with_suffix(""))
    (package_directory,) = prefix.glob("lib/python*/site-packages/detectron2")
    shutil.copytree(package_directory, project_directory / "detectron2")
    shutil.copy(prefix / "info/licenses/LICENSE", project_directory)


def clone_main(checkout: Path) -> None:
    """Fetch `MAIN_COMMIT` into the new directory `checkout`. Git verifies the object hashes."""
    subprocess.run(["git", "init", "--quiet", checkout], check=True)
    git = ["git", "-C", checkout]
    subprocess.run(
        [*git, "fetch", "--quiet", "--depth=1", MAIN_REPOSITORY, MAIN_COMMIT], check=True
    )
    subprocess.run([*git, "checkout", "--quiet", MAIN_COMMIT], check=True)


def copy_checkout(checkout: Path, project_directory: Path) -> None:
    """Copy the package, configs and license of a Detectron2 checkout into `project_directory`."""
    if not (checkout / "detectron2/__init__.py").is_file():
        raise SourceError(f"'{checkout}' is not 0.6, main, or the path of a Detectron2 checkout.")
    for source, destination in CHECKOUT_DIRECTORIES.items():
        shutil.copytree(
            checkout / source, project_directory / "detectron2" / destination, dirs_exist_ok=True
        )
    shutil.copy(checkout / "LICENSE", project_directory)


def patch_sources(package_directory: Path) -> None:
    """Apply `SOURCE_PATCHES` in place to a copy of the `detectron2` package."""
    (package_directory / "_missing_extension.py").write_text(MISSING_EXTENSION, "utf-8")
    for glob, pattern, replacement in SOURCE_PATCHES:
        for path in package_directory.glob(glob):
            text = re.sub(pattern, replacement, path.read_text("utf-8"), flags=re.MULTILINE)
            path.write_text(text, "utf-8")


def install_detectron2(source: str) -> None:
    """Install Detectron2 and its dependencies with pip.

    Args:
        source: "0.6", "main", or the path of a Detectron2 checkout, which is not modified.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        project_directory = Path(temporary_directory, "project")
        if source == "0.6":
            download_release(archive_path := Path(temporary_directory, Path(RELEASE_ARCHIVE).name))
            extract_release(archive_path, project_directory)
        elif source == "main":
            clone_main(checkout := Path(temporary_directory, "checkout"))
            copy_checkout(checkout, project_directory)
        else:
            copy_checkout(Path(source).expanduser(), project_directory)
        patch_sources(project_directory / "detectron2")
        (project_directory / "pyproject.toml").write_text(PYPROJECT, "utf-8")
        pip_install = [sys.executable, "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip_install, project_directory], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "source",
        nargs="?",
        default="0.6",
        help="0.6 (from conda-forge; the default), main (from GitHub), or the path of a checkout",
    )
    try:
        install_detectron2(parser.parse_args().source)
    except (SourceError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
