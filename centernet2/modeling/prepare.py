"""The changes that this package's builders apply to the modules that they construct."""

from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from torch import nn

from centernet2 import patches
from centernet2.modeling.ignore_regions import IgnoreAwareCascadeROIHeads
from centernet2.modeling.optimized.replace import ModuleT, replace_with_optimized_modules
from centernet2.modeling.two_stage.rpn import OptimizedRPN

_STAGE_SUBCLASSES: dict[type, type] = {
    RPN: OptimizedRPN,
    CascadeROIHeads: IgnoreAwareCascadeROIHeads,
}


def prepare_module(module: ModuleT) -> ModuleT:
    """Tune the process's allocator, then modify `module` in place and return it. Idempotent."""
    patches.retain_freed_memory()
    extend_builtin_stages(module)
    return replace_with_optimized_modules(module)


def extend_builtin_stages(module: nn.Module) -> None:
    """Switch each `RPN` and `CascadeROIHeads` in `module` to this package's subclass.

    This changes training: both then exclude ignore regions from the background, and the RPN drops
    non-finite proposals instead of raising. A user's subclass is not changed.
    """
    for submodule in module.modules():
        if type(submodule) in _STAGE_SUBCLASSES:
            submodule.__class__ = _STAGE_SUBCLASSES[type(submodule)]
