"""Config defaults, loading, and the policies of individual keys."""

from centernet2.config.defaults import add_centernet_config, get_default_config
from centernet2.config.loader import Opts, merge_overrides, parse_opts, restore_config
from centernet2.config.policies import (
    CLASS_COUNT_KEYS,
    KeyPolicy,
    has_policy,
    select_result_values,
    select_values,
)
from centernet2.config.queries import (
    flatten_config,
    get_class_loss_name,
    get_overridden_loss_flags,
    get_unsupported_feature,
    get_value,
    is_rgb,
    validate_no_box_predictor_keys,
)
from centernet2.config.ranges import validate_config

__all__ = [
    "CLASS_COUNT_KEYS",
    "KeyPolicy",
    "Opts",
    "add_centernet_config",
    "flatten_config",
    "get_class_loss_name",
    "get_default_config",
    "get_overridden_loss_flags",
    "get_unsupported_feature",
    "get_value",
    "has_policy",
    "is_rgb",
    "merge_overrides",
    "parse_opts",
    "restore_config",
    "select_result_values",
    "select_values",
    "validate_config",
    "validate_no_box_predictor_keys",
]
