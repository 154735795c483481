"""Rewrites an OpenVINO model's 3x3 convolutions as `ops.kernels.winograd` computes them.

OpenVINO's CPU plugin has only direct convolutions. The rewrite is applied on loading and is not
saved, because it needs float32 arithmetic and quadruples the weights.
"""

from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as op
from openvino.utils import replace_node

from centernet2.ops.kernels import winograd
from centernet2.ops.kernels.winograd import INPUT_TILE, OUTPUT_TILE

# With fewer, the transforms cost what they save. Layers with more have small feature maps, which
# do not amortize reading the larger weights.
_MIN_CHANNELS, _MAX_CHANNELS = 192, 512
# `Gather` returns zeros for an index that is out of range, which pads the input.
_PADDING_INDEX = 2**29
_UNIT_ATTRIBUTES = ("strides", "dilations", "pads_begin", "pads_end")


def rewrite_convolutions(model: ov.Model) -> None:
    """Replace the float32 convolutions of `model` that Winograd's algorithm speeds up, in place."""
    weights_by_name: dict[str, Any] = {}
    for node in filter(_is_faster, model.get_ordered_ops()):
        source = node.input_value(1).get_node()
        if (name := source.get_name()) not in weights_by_name:  # Pyramid levels share weights.
            weights_by_name[name] = _transform_weight(source.data)
        replace_node(node, _build_convolution(node.input_value(0), weights_by_name[name]))
    model.validate_nodes_and_infer_types()


def _is_faster(node: Any) -> bool:
    if node.get_type_name() != "Convolution":
        return False
    weight, attributes = node.input_value(1).get_node(), node.get_attributes()
    if weight.get_type_name() != "Constant" or weight.get_element_type() != ov.Type.f32:
        return False
    out_channels, in_channels, *kernel_size = weight.shape
    return (
        kernel_size == [3, 3]
        and all(attributes[key] == [1, 1] for key in _UNIT_ATTRIBUTES)
        and all(_MIN_CHANNELS <= count <= _MAX_CHANNELS for count in (in_channels, out_channels))
    )


def _transform_weight(weight: np.ndarray) -> Any:
    """Map `weight` [C', C, 3, 3] to one matrix per frequency, [36, C, C']."""
    kernels = weight.transpose(2, 3, 1, 0)
    frequencies = winograd.WEIGHT_TRANSFORM.numpy() @ kernels.reshape(9, -1)
    return op.constant(frequencies.reshape(-1, *kernels.shape[2:]))


def _build_convolution(x: Any, weight: Any) -> Any:
    """Return the convolution of `x` [N, C, H, W] with a transformed `weight`."""
    frequency_count, in_channels, out_channels = weight.shape
    tile_indices, output_indices = _build_indices(x)
    locations = _reshape(op.transpose(x, [0, 2, 3, 1]), [-1, in_channels])
    tiles = _reshape(op.gather(locations, tile_indices, 0), [frequency_count, -1])
    frequencies = _multiply(winograd.INPUT_TRANSFORM.numpy(), tiles)
    products = _multiply(_reshape(frequencies, [frequency_count, -1, in_channels]), weight)
    outputs = _multiply(
        winograd.OUTPUT_TRANSFORM.numpy(), _reshape(products, [frequency_count, -1])
    )
    y = op.gather(_reshape(outputs, [-1, out_channels]), output_indices, 0)
    # An identity convolution fuses the following bias and ReLU, and gives the result the
    # channels-last layout, without which RoIAlign is ten times slower.
    identity = np.ones((out_channels, 1, 1, 1, 1), np.float32)
    y = op.transpose(y, [0, 3, 1, 2])
    return op.group_convolution(y, identity, [1, 1], [0, 0], [0, 0], [1, 1])


def _build_indices(x: Any) -> tuple[Any, Any]:
    """Return the locations of `x` that its T tiles read, and the tile outputs that form the result.

    Returns:
        [6, 6, N, tile rows, tile columns], indices into the N * H * W locations; and [N, H, W],
        indices into the 4 * 4 * T outputs.
    """
    shape = op.shape_of(x, "i32")
    batch_size, height, width = (op.gather(shape, axis, 0) for axis in (0, 2, 3))
    images = _arange(batch_size)
    (tile_rows, row_count), (tile_columns, column_count) = map(_locate_tiles, (height, width))
    tile_indices = (
        _reshape(images * height * width, [1, 1, -1, 1, 1])
        + _reshape(_mark_padding(tile_rows, height, width), [INPUT_TILE, 1, 1, -1, 1])
        + _reshape(_mark_padding(tile_columns, width, _int(1)), [1, INPUT_TILE, 1, 1, -1])
    )
    side, tiles_per_image = _int(OUTPUT_TILE), row_count * column_count
    tile_count, rows, columns = batch_size * tiles_per_image, _arange(height), _arange(width)
    output_indices = (
        _reshape(images * tiles_per_image, [-1, 1, 1])
        + _reshape(op.mod(rows, side) * side * tile_count + rows / side * column_count, [1, -1, 1])
        + _reshape(op.mod(columns, side) * tile_count + columns / side, [1, 1, -1])
    )
    return tile_indices, output_indices


def _locate_tiles(length: Any) -> tuple[Any, Any]:
    """Return the coordinates [6, tiles] that each tile reads along an axis, and the tile count."""
    count = (length + _int(OUTPUT_TILE - 1)) / _int(OUTPUT_TILE)
    return _arange(count) * _int(OUTPUT_TILE) + _int(np.arange(-1, INPUT_TILE - 1)[:, None]), count


def _mark_padding(coordinates: Any, length: Any, stride: Any) -> Any:
    is_inside = op.logical_and(op.greater_equal(coordinates, _int(0)), op.less(coordinates, length))
    return op.select(is_inside, coordinates * stride, _int(_PADDING_INDEX))


def _arange(count: Any) -> Any:
    return op.range(_int(0), count, _int(1), "i32")


def _int(value: Any) -> Any:
    return op.constant(np.asarray(value, np.int32))


def _reshape(x: Any, shape: list[int]) -> Any:
    return op.reshape(x, shape, special_zero=False)


def _multiply(left: Any, right: Any) -> Any:
    return op.matmul(left, right, transpose_a=False, transpose_b=False)
