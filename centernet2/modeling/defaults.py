"""Default arguments of the meta-architectures that are built without a `CfgNode`."""

from typing import Any

from detectron2.modeling import Backbone

# For BGR images, as Detectron2's ImageNet-pretrained ResNets expect.
PIXEL_MEAN = (103.530, 116.280, 123.675)
PIXEL_STD = (1.0, 1.0, 1.0)


def get_pyramid_kwargs(backbone: Backbone) -> dict[str, Any]:
    """Return the `in_channels`, `in_features` and `strides` that describe all backbone outputs.

    Raises:
        ValueError: the outputs differ in their number of channels.
    """
    shapes = backbone.output_shape()
    channels = {shape.channels for shape in shapes.values()}
    if len(channels) != 1:
        raise ValueError(f"`backbone` must be a feature pyramid of one width, not {channels}.")
    names = sorted(shapes, key=lambda name: shapes[name].stride)
    strides = [shapes[name].stride for name in names]
    return {"in_channels": channels.pop(), "in_features": names, "strides": strides}
