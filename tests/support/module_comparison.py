"""Checks that two ways of constructing a model give the same model."""

from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from torch import nn


def assert_same_modules(actual, expected):
    """Compare module types, hyperparameters, and the names, shapes and trainability of tensors.

    The values of non-persistent buffers, such as anchors and pixel means, are compared too.
    """
    actual, expected = _describe_modules(actual), _describe_modules(expected)
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    differences = {
        key: (actual[key], value) for key, value in expected.items() if actual[key] != value
    }
    assert not differences, differences


def _describe_modules(model):
    description = {}
    for path, module in model.named_modules():
        description[path] = type(module)
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in tensors:
            is_constant = name in module._non_persistent_buffers_set and not tensor.is_meta
            values = tensor.tolist() if is_constant else tensor.shape
            description[path, name] = values, tensor.requires_grad
        for name in vars(module).keys() - vars(nn.Module()).keys():
            value = getattr(module, name)
            if name == "loss_weight":  # Detectron2 treats a missing weight as 1.
                value = {key: weight for key, weight in value.items() if weight != 1}
            description[path, name] = _describe_value(value)
    return description


def _describe_value(value):
    if isinstance(value, list | tuple):
        return [_describe_value(item) for item in value]
    if isinstance(value, dict):
        return {key: _describe_value(item) for key, item in value.items()}
    if isinstance(value, Matcher | Box2BoxTransform):
        return _describe_value(vars(value))
    return value if isinstance(value, int | float | str) else type(value)
