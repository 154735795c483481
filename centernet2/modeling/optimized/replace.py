"""Switching built-in modules to optimized subclasses with the same parameters and results."""

from typing import Any, TypeVar

from detectron2.layers import Conv2d, ROIAlign
from detectron2.modeling import FPN, GeneralizedRCNN
from detectron2.modeling.backbone.resnet import (
    BasicBlock,
    BasicStem,
    BottleneckBlock,
    DeformBottleneckBlock,
    ResNet,
)
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads.box_head import FastRCNNConvFCHead
from detectron2.modeling.roi_heads.mask_head import MaskRCNNConvUpsampleHead
from detectron2.projects.point_rend import PointRendMaskHead
from detectron2.projects.point_rend.point_head import StandardPointHead
from torch import nn

from centernet2.modeling.layers.conv import OptimizedConv2d
from centernet2.modeling.layers.group_norm import OptimizedGroupNorm
from centernet2.modeling.optimized.fpn import OptimizedFPN
from centernet2.modeling.optimized.linear import OptimizedBoxHead, OptimizedLinear
from centernet2.modeling.optimized.mask_heads import OptimizedMaskHead, OptimizedPointRend
from centernet2.modeling.optimized.pooler import OptimizedROIPooler
from centernet2.modeling.optimized.resnet import (
    OptimizedBasicBlock,
    OptimizedBottleneckBlock,
    OptimizedDeformBlock,
    OptimizedResNet,
    OptimizedStage,
    OptimizedStem,
)
from centernet2.modeling.preprocessing import OptimizedRCNN

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_BLOCK_SUBCLASSES: dict[type, type[nn.Module]] = {
    BasicStem: OptimizedStem,
    BasicBlock: OptimizedBasicBlock,
    BottleneckBlock: OptimizedBottleneckBlock,
    DeformBottleneckBlock: OptimizedDeformBlock,
}
_STAGE_BLOCK_TYPES = ({OptimizedBasicBlock}, {OptimizedBottleneckBlock}, {OptimizedDeformBlock})
# Detectron2's keypoint loss and decoding take views that channels-last tensors do not allow.
_EXCLUDED_CHILDREN = ("keypoint_head", "keypoint_pooler")


def replace_with_optimized_modules(module: ModuleT) -> ModuleT:
    """Switch `module` and its descendants to their optimized subclasses in place, and return it.

    Assigning `__class__` preserves the plain lists in which Detectron2's modules also reference
    their layers. Only exact types are changed, so a user's subclass keeps its `forward`.
    """
    for name, child in module.named_children():
        if name not in _EXCLUDED_CHILDREN:
            replace_with_optimized_modules(child)
    optimized_class = _get_optimized_class(module)
    if optimized_class is OptimizedConv2d and not isinstance(module, Conv2d):
        for attribute in ("norm", "activation"):
            setattr(module, attribute, None)
    if optimized_class is not None:
        module.__class__ = optimized_class  # type: ignore[assignment]
    return module


def _get_optimized_class(module: Any) -> type[nn.Module] | None:
    module_type = type(module)
    if module_type in (nn.Conv2d, Conv2d):
        pads_with_zeros = module.padding_mode == "zeros" and isinstance(module.padding, tuple)
        return OptimizedConv2d if pads_with_zeros else None
    if module_type is nn.GroupNorm and module.affine and module.bias is not None:
        return OptimizedGroupNorm
    if module_type is nn.Linear:
        return OptimizedLinear
    if module_type is FastRCNNConvFCHead and type(getattr(module, "fc1", None)) is OptimizedLinear:
        return OptimizedBoxHead
    if module_type is FPN and module._fuse_type == "sum":
        return OptimizedFPN if set(map(type, module.lateral_convs)) == {OptimizedConv2d} else None
    if module_type is MaskRCNNConvUpsampleHead:
        return OptimizedMaskHead
    if (
        module_type is PointRendMaskHead
        and type(getattr(module, "point_head", None)) is StandardPointHead
    ):
        return OptimizedPointRend
    if module_type is GeneralizedRCNN:
        return OptimizedRCNN
    if module_type is ResNet and module.num_classes is None:
        return OptimizedResNet
    if module_type is ROIPooler:
        return OptimizedROIPooler if isinstance(module.level_poolers[0], ROIAlign) else None
    if module_type in _BLOCK_SUBCLASSES and all(
        isinstance(child, OptimizedConv2d) for child in module.children()
    ):
        return _BLOCK_SUBCLASSES[module_type]
    if module_type is nn.Sequential and set(map(type, module.children())) in _STAGE_BLOCK_TYPES:
        return OptimizedStage
    return None
