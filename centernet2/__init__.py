"""CenterNet2 for Detectron2. Importing this package registers its models and datasets."""

import importlib
from typing import TYPE_CHECKING, Any

from centernet2 import _environment, patches
from centernet2.errors import CenterNet2Error

if TYPE_CHECKING:
    from centernet2 import model_zoo, modeling
    from centernet2.api.average import average
    from centernet2.api.check import check
    from centernet2.api.convert import convert
    from centernet2.api.evaluate import evaluate
    from centernet2.api.export import export
    from centernet2.api.predict import predict
    from centernet2.api.submit import submit
    from centernet2.api.train import train
    from centernet2.config import add_centernet_config
    from centernet2.evaluation import score
    from centernet2.inference import Detector
    from centernet2.modeling.class_losses import ClassLoss, register_class_loss

__version__ = "0.6.0"

__all__ = [
    "CenterNet2Error",
    "ClassLoss",
    "Detector",
    "add_centernet_config",
    "average",
    "check",
    "convert",
    "evaluate",
    "export",
    "model_zoo",
    "modeling",
    "predict",
    "register_class_loss",
    "score",
    "submit",
    "train",
]

# The submodule that provides each public name. A name that maps to itself is that submodule.
_EXPORT_SUBMODULES = {
    "ClassLoss": "modeling.class_losses",
    "Detector": "inference",
    "add_centernet_config": "config",
    "average": "api.average",
    "check": "api.check",
    "convert": "api.convert",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "model_zoo": "model_zoo",
    "modeling": "modeling",
    "predict": "api.predict",
    "register_class_loss": "modeling.class_losses",
    "score": "evaluation",
    "submit": "api.submit",
    "train": "api.train",
}


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_SUBMODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _environment.load_detectron2()
    submodule_name = _EXPORT_SUBMODULES[name]
    submodule = importlib.import_module(f"{__name__}.{submodule_name}")
    return submodule if name == submodule_name else getattr(submodule, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


patches.set_environment_defaults()
patches.clamp_hub_timeouts()

# Importing the submodules registers the models and datasets, and takes seconds. The CLI does it
# only for the subcommands that need it, so that `--help` and `score` start quickly.
if not _environment.is_cli_process():
    globals().update({name: __getattr__(name) for name in _EXPORT_SUBMODULES})
