import gc
import logging
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from config_opts import NO_AUGMENTATION, TRAINED_MODEL
from filelock import FileLock
from speedups import apply_speedups

# Triton reads this when torchvision imports it, and then runs kernels on CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import centernet2
from centernet2.data.synthetic.long_tail import write_long_tail_dataset
from centernet2.data.synthetic.shapes import write_shapes_dataset
from centernet2.utils.logging import logger

# The slowest files run first, to balance the workers. One worker builds `trained` for the second
# path while another runs the first.
SLOWEST_TEST_PATHS = ("modeling/test_parity.py", "engine/test_lvis.py", "exports/", "engine/")


def pytest_configure(config):
    config.option.loadscopereorder = False  # pytest-xdist would sort by test count.


def pytest_collection_modifyitems(items):
    items.sort(
        key=lambda item: [f"tests/{prefix}" not in item.nodeid for prefix in SLOWEST_TEST_PATHS]
    )


@pytest.fixture(scope="session", autouse=True)
def speed_up_process():
    apply_speedups()
    yield
    gc.unfreeze()  # Triton's bindings report objects that are still frozen at exit as leaks.


@pytest.fixture(scope="session", autouse=True)
def isolate_cache(tmp_path_factory):
    os.environ["CENTERNET2_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def restore_logger():
    """The command line, run in this process, would hide later tests' records from `caplog`."""
    yield
    logger.handlers.clear()
    logger.setLevel(logging.NOTSET)
    logger.propagate = True


@pytest.fixture(scope="session")
def sample_data():
    """The directory of public datasets, which are not part of the repository."""
    root = (
        Path(os.environ.get("CENTERNET2_TEST_DATA", Path(__file__).parents[2] / "shared")) / "data"
    )
    if not root.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "no sample data; set CENTERNET2_TEST_DATA"
        )
    return root


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "scenes"
    write_shapes_dataset(root, train=12, valid=5)
    return root


@pytest.fixture(scope="session")
def trained(scenes, tmp_path_factory):
    """A run that overfits the training split of `scenes`. Tests must not modify its directory."""
    # The workers of pytest-xdist share one run, in the parent of their temporary directories.
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    opts = [*TRAINED_MODEL, *NO_AUGMENTATION, "INPUT.COLOUR_JITTER", 0.0, "SEED", 0]
    opts += ["SOLVER.MAX_ITER", 128, "SOLVER.BASE_LR", 0.006, "TEST.EVALUATIONS", 1]
    with FileLock(root / "trained.lock"):
        if not (pickle_path := root / "trained.pickle").exists():
            output = tmp_path_factory.mktemp("run")
            run = centernet2.train(scenes, "CenterNet2_demo", output=output, opts=opts)
            pickle_path.write_bytes(pickle.dumps(run))
    return pickle.loads(pickle_path.read_bytes())


@pytest.fixture(scope="session")
def long_tail(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "long_tail"
    write_long_tail_dataset(root, train=10, val=5)
    return root


@pytest.fixture
def compute_lvis_metrics(monkeypatch):
    """A function that returns the `lvis` package's metrics, in percent, for a results file."""
    import lvis

    monkeypatch.setattr(np, "float", float, raising=False)

    def compute_metrics(annotations, results, task, per_image=300):
        ground_truth = lvis.LVIS(str(annotations))
        evaluation = lvis.LVISEval(
            ground_truth, lvis.LVISResults(ground_truth, str(results), per_image), task
        )
        evaluation.run()
        return {key: None if ap < 0 else 100 * ap for key, ap in evaluation.results.items()}

    return compute_metrics
