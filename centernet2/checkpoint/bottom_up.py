"""Locates a model's bottom-up network, which is the submodule that ImageNet weights initialize."""

from torch import nn

# The attributes under which feature pyramids and upsampling networks hold their bottom-up network.
_BOTTOM_UP_ATTRIBUTES = ("bottom_up", "backbone", "base")


def get_bottom_up_name(model: nn.Module) -> str:
    """Return the dotted name of the innermost backbone of `model`, for `get_submodule`."""
    path = "backbone"
    while inner := [
        name for name in _BOTTOM_UP_ATTRIBUTES if hasattr(model.get_submodule(path), name)
    ]:
        path += f".{inner[0]}"
    return path
