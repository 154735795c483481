import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent

setup(
    name="centernet2",
    version=re.search(r'__version__ = "(.+)"', (ROOT / "centernet2/__init__.py").read_text())[1],
    description="CenterNet2 object detection as a Detectron2 plugin",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.14",
    packages=[*find_packages(include=["centernet2*"]), "centernet2.configs", "centernet2_tools"],
    package_dir={"centernet2.configs": "configs", "centernet2_tools": "tools"},
    package_data={
        "centernet2": ["py.typed", "**/*.jinja"],
        "centernet2.configs": ["**/*.yaml", "**/*.py"],
    },
    # Detectron2 must not be listed: the PyPI package of that name is not from its authors.
    # `centernet2-install-detectron2` installs it and its dependencies, using pip and py-rattler.
    install_requires=[
        "av>=19",
        "defusedxml",
        "filelock>=3.25",
        "gdown>=7",
        "hotcoco>=1.3",
        "jinja2",
        "matplotlib",
        "msgspec",
        "numpy>=2",
        "opencv-python-headless",
        "pi-heif",
        "pillow>=11.3",
        "pip",
        "py-rattler>=0.30",
        "pycocotools",
        "pyyaml",
        "safetensors",
        "scipy",
        "tabulate",
        "timm>=1.0",
        "torch>=2.11",
        "torchvision",
        "tqdm",
    ],
    extras_require={
        "onnx": ["onnxruntime>=1.25", "onnxscript>=0.7"],
        "openvino": ["onnxscript>=0.7", "openvino>=2026"],
        "int8": ["nncf>=3", "onnxruntime>=1.25"],
        "track": ["trackers>=2.6"],
        "wandb": ["wandb>=0.32"],
        # The client, and what its default SQLite store needs. The `mlflow` package adds the UI.
        "mlflow": ["alembic", "mlflow-skinny>=3.19", "sqlalchemy"],
        "clip": ["open_clip_torch>=4"],
        "dev": ["build", "import-linter", "mypy", "pytest", "pytest-xdist", "ruff", "types-PyYAML"],
    },
    entry_points={
        "console_scripts": [
            "centernet2 = centernet2.cli:main",
            "centernet2-install-detectron2 = centernet2_tools.install_detectron2:main",
        ]
    },
)
