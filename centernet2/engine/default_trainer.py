"""Makes Detectron2's `DefaultTrainer` reject a config that it would train incorrectly."""

import functools
import inspect
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer

from centernet2.config import KeyPolicy, get_default_config, get_value, select_values
from centernet2.errors import ConfigError


def is_overridden(cls: type, base: type, *method_names: str) -> bool:
    """Return whether `cls` overrides any of the methods `method_names` of its base class `base`."""
    return any(
        inspect.getattr_static(cls, name) is not inspect.getattr_static(base, name)
        for name in method_names
    )


def guard_default_trainer() -> None:
    """Wrap `DefaultTrainer.__init__`, for the whole process, to validate this package's keys."""
    original_init = DefaultTrainer.__init__

    @functools.wraps(original_init)
    def validate_and_init(self: DefaultTrainer, cfg: CfgNode, *args: Any, **kwargs: Any) -> None:
        if values := _find_unsupported_values(type(self), cfg):
            raise ConfigError(
                f"Detectron2's DefaultTrainer does not implement {', '.join(values)}. Use or "
                "subclass centernet2.engine.Trainer, or reset these keys to their defaults."
            )
        original_init(self, cfg, *args, **kwargs)

    DefaultTrainer.__init__ = validate_and_init


def _find_unsupported_values(trainer_class: type, cfg: CfgNode) -> list[str]:
    """A subclass that overrides a builder is assumed to implement that builder's keys."""
    if "TRIPLETS" not in cfg.MODEL:  # `add_centernet_config` was not called.
        return []
    policy, values = KeyPolicy.CUSTOM_LOOP, []
    if not is_overridden(trainer_class, DefaultTrainer, "build_optimizer"):
        policy |= KeyPolicy.CUSTOM_OPTIMIZER
        clip_cfg = cfg.SOLVER.CLIP_GRADIENTS
        if clip_cfg.ENABLED and clip_cfg.CLIP_TYPE == "full_model":
            values.append("SOLVER.CLIP_GRADIENTS.CLIP_TYPE full_model")
    if not is_overridden(trainer_class, DefaultTrainer, "build_train_loader"):
        policy |= KeyPolicy.CUSTOM_LOADER
        if cfg.DATALOADER.SAMPLER_TRAIN == "ClassAwareSampler":
            values.append("DATALOADER.SAMPLER_TRAIN ClassAwareSampler")
    for key, default in select_values(get_default_config(), policy).items():
        value = get_value(cfg, key)
        if (value or default) and value not in (default, str(default).lower()):
            values.append(f"{key} {value}")
    return values
