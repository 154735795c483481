"""Every numeric config key has a range, and a value outside it is an error that names the key."""

import fnmatch
import math
import re

import pytest
from small_models import build_small_config

from centernet2 import model_zoo
from centernet2.config import (
    flatten_config,
    get_default_config,
    merge_overrides,
    ranges,
    validate_config,
)
from centernet2.engine import Trainer
from centernet2.errors import ConfigError

DEFAULTS = flatten_config(get_default_config())
NUMERIC_KEYS = [key for key, value in DEFAULTS.items() if ranges.is_numeric(value)]


def test_every_numeric_key_has_a_range():
    missing_keys = [key for key in NUMERIC_KEYS if ranges.get_range(key) is None]
    assert missing_keys == [], "Add these keys to the table in centernet2/config/ranges.py."


def test_every_range_pattern_matches_a_config_key():
    main_only_keys = ["MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER", "SOLVER.NUM_DECAYS"]
    keys = [*DEFAULTS, *main_only_keys]
    assert [item for item in ranges._RANGES_BY_PATTERN if not fnmatch.filter(keys, item)] == []


def test_defaults_and_zoo_configs_are_in_range():
    validate_config(get_default_config())
    for name in model_zoo.get_config_names():
        model_zoo.get_config(name)


def test_nan_is_rejected_for_every_numeric_key():
    def fill_with_nan(value):
        return list(map(fill_with_nan, value)) if isinstance(value, list | tuple) else math.nan

    for key in NUMERIC_KEYS:
        with pytest.raises(ConfigError, match=re.escape(key)):
            ranges.validate_value(key, fill_with_nan(DEFAULTS[key]), "the test")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("INPUT.MIN_SIZE_TEST", "-5", "at least 0"),
        ("INPUT.MAX_SIZE_TEST", "0", "positive"),
        ("SEED", "99999999999", "at most"),
        ("DATALOADER.NUM_WORKERS", "-1", "at least 0"),
        ("SOLVER.BASE_LR", "1e999", "finite"),
        ("SOLVER.WEIGHT_DECAY_BIAS", "-1.0", "at least 0"),
        ("SOLVER.STEPS", "(5, 3)", "ascending"),
        ("SOLVER.STEPS", "('a',)", "numeric"),
        ("SOLVER.STEPS", "{1: 2}", "a value like"),
        ("SOLVER.STEPS", "{[]: 2}", "a value like"),
        ("MODEL.ROI_HEADS.SCORE_THRESH_TEST", "50", r"in \[0, 1\]"),
        ("MODEL.PIXEL_STD", "[1, 0, 1]", "positive"),
        ("MODEL.CENTERNET.SOI", "[0, 80]", "a value like"),
        ("TEST.DETECTIONS_PER_IMAGE", "0", "nonzero"),
        ("INPUT.SCALE_RANGE", "(0.5,)", "2 numbers"),
        ("INPUT.MIN_SIZE_TRAIN", "()", "non-empty"),
        ("INPUT.MIN_SIZE_TRAIN", "(640.5,)", "an integer"),
        ("INPUT.FIT_SIZE_RANGE", "(640, 320)", "ascending"),
    ],
)
def test_invalid_value_raises_with_key_and_requirement(key, value, message):
    with pytest.raises(ConfigError, match=f"^{re.escape(key)} .*{message}"):
        merge_overrides(get_default_config(), {key: value})


def test_sentinel_values_and_user_keys_are_accepted():
    cfg = get_default_config()
    cfg.MODEL.CUSTOM_WEIGHT = -1.0
    overrides = {
        "SEED": -1,
        "INPUT.MIN_SIZE_TEST": 0,
        "TEST.DETECTIONS_PER_IMAGE": -1,
        "SOLVER.STEPS": (),
        "SOLVER.CLIP_GRADIENTS.NORM_TYPE": math.inf,
        "MODEL.ANCHOR_GENERATOR.SIZES": [32, 64],
        "MODEL.CUSTOM_WEIGHT": -2.0,
    }
    merge_overrides(cfg, overrides)
    validate_config(cfg)
    assert flatten_config(cfg).items() >= overrides.items()


def test_trainer_validates_values_that_were_assigned_directly():
    cfg = build_small_config("CenterNet2")
    cfg.DATALOADER.NUM_WORKERS = -1
    with pytest.raises(ConfigError, match="NUM_WORKERS must be"):
        Trainer(cfg)
    with pytest.raises(ConfigError, match=r"MODEL\.DEVICE"):
        Trainer(build_small_config("CenterNet2", "meta"))
