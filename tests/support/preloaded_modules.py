"""The imports of the fork server in `processes.py`."""

import importlib

from speedups import apply_speedups

from centernet2 import patches

patches.import_timm()
for name in (
    "centernet2.api.train_net",
    "centernet2.cli",
    "matplotlib.backends.backend_svg",
    "torch._dynamo",
    "torch.utils.tensorboard",
):
    importlib.import_module(name)
apply_speedups()
