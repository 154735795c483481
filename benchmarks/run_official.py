"""Run a script that imports the official code: `python run_official.py SCRIPT [ARG ...]`.

That code compiles its two focal losses with `torch.jit.script`, which PyTorch 2.16 removed. There
they run eagerly. Its data loader workers are forked, as before Python 3.14, and so inherit that.
"""

import multiprocessing
import runpy
import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    vars(torch.jit).setdefault("script", lambda function: function)
    multiprocessing.set_start_method("fork")
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
