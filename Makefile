# `make demo` and `make test` first build .venv, which serves CPUs and NVIDIA GPUs alike.
#
#   DETECTRON2=0.6|main|PATH   The Detectron2 to install. .venv keeps it until another is given.
#   CUDA=1                     Makes `setup` warn if PyTorch finds no GPU.

PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
BIN := $(CURDIR)/.venv/bin
ENVIRONMENT_STAMP := .venv/.python-$(PYTHON_VERSION)
INSTALLED_DETECTRON2 := $(shell cat .venv/.detectron2 2>/dev/null)
DETECTRON2 ?= $(or $(INSTALLED_DETECTRON2),0.6)
export PYTHONNOUSERSITE = 1
export PIP_ROOT_USER_ACTION = ignore

.PHONY: setup demo test test-gpu test-detectron2-main lint
ifneq ($(DETECTRON2),$(INSTALLED_DETECTRON2))
.PHONY: .venv/.detectron2
endif

setup: .venv/.detectron2
ifeq ($(CUDA),1)
	@"$(BIN)/python" -c "import torch; torch.cuda.is_available() or \
		print(f'warning: PyTorch finds no GPU with a driver for CUDA {torch.version.cuda}.')"
endif

demo: setup
	"$(BIN)/centernet2" demo

# The tests' models are small, and gain more from a process each than from threads.
test: setup
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest -n auto --maxprocesses 4 --dist loadfile

test-gpu: setup
	"$(BIN)/python" benchmarks/gpu_suite.py $(ARGS)

# DETECTRON2_MAIN is a checkout of Detectron2, which is neither compiled nor installed.
test-detectron2-main: setup
	test -d "$(DETECTRON2_MAIN)/detectron2"
	PYTHONPATH="$(DETECTRON2_MAIN)" "$(BIN)/python" -m pytest tests/modeling/test_parity.py \
		tests/engine/test_zoo_training.py

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

.venv/.detectron2: tools/install_detectron2.py .venv/.installed
	"$(BIN)/python" tools/install_detectron2.py "$(DETECTRON2)"
	echo "$(DETECTRON2)" > $@

.venv/.installed: setup.py $(ENVIRONMENT_STAMP)
	"$(BIN)/python" -m pip install --quiet --editable ".[dev,clip,onnx,openvino,int8,wandb,mlflow]"
	@# The tests' LVIS oracle, and the `track` extra. Both require a second OpenCV, which would
	@# overwrite the headless one.
	"$(BIN)/python" -m pip install --quiet --no-deps lvis trackers
	"$(BIN)/python" -m pip install --quiet rich supervision
	touch $@

$(ENVIRONMENT_STAMP):
	sh tools/create_venv.sh "$(PYTHON_VERSION)" "$(PYTHON)"
	touch $@
