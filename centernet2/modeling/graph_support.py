"""Which models can run with static shapes, and which of those a CUDA graph can replay."""

from collections.abc import Iterable
from typing import Any

from detectron2.modeling import GeneralizedRCNN
from detectron2.projects.point_rend import PointRendMaskHead
from torch import nn

from centernet2.modeling.centernet import CenterNet
from centernet2.modeling.double_anchor import DoubleAnchorRPN
from centernet2.modeling.spec import get_class_spec
from centernet2.modeling.two_stage.roi_heads import CustomCascadeROIHeads, CustomROIHeads
from centernet2.modeling.two_stage.rpn import OptimizedRPN

_LIBRARIES = frozenset({"centernet2", "detectron2", "timm", "torch", "torchvision"})


def get_static_shape_blocker(model: Any) -> str | None:
    """The name of a component that would treat padding rows as objects, or None."""
    if not get_class_spec(type(model)).supports_static_shapes:
        return type(model).__name__
    if not isinstance(model, GeneralizedRCNN):
        return None
    if not isinstance(model.proposal_generator, CenterNet | OptimizedRPN | DoubleAnchorRPN):
        return type(model.proposal_generator).__name__
    if not isinstance(model.roi_heads, CustomROIHeads | CustomCascadeROIHeads):
        return type(model.roi_heads).__name__
    return "MODEL.KEYPOINT_ON" if model.roi_heads.keypoint_on else None


def get_cuda_graph_blocker(model: nn.Module) -> str | None:
    """The name of a component that a CUDA graph cannot capture at inference, or None."""
    # PointRend copies sizes from the host in every call.
    has_point_head = any(isinstance(module, PointRendMaskHead) for module in model.modules())
    return get_static_shape_blocker(model) or ("PointRend" if has_point_head else None)


def has_user_code(modules: Iterable[nn.Module]) -> bool:
    """Whether any of `modules` has a user's class, `forward` or hook.

    Such code may not expect padding rows, and a graph replay would skip its side effects.
    """
    for module in modules:
        hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
        callables = type(module), *(hook for table in hooks for hook in table.values())
        packages = (str(getattr(item, "__module__", "")).partition(".")[0] for item in callables)
        if "forward" in vars(module) or not _LIBRARIES.issuperset(packages):
            return True
    return False
