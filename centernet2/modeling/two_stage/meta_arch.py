"""The CenterNet2 meta-architecture, and the base class of this package's two-stage detectors."""

from typing import Any

from detectron2.config import configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone

from centernet2.modeling.centernet import CenterNet
from centernet2.modeling.defaults import PIXEL_MEAN, PIXEL_STD, get_pyramid_kwargs
from centernet2.modeling.ignore_regions import register_ignore_region_hooks
from centernet2.modeling.prepare import prepare_module
from centernet2.modeling.preprocessing import OptimizedRCNN
from centernet2.modeling.spec import RCNN_SPEC
from centernet2.modeling.two_stage.box_predictor import BoxPredictor
from centernet2.modeling.two_stage.image_labels import register_image_label_hooks
from centernet2.modeling.two_stage.roi_heads import CustomCascadeROIHeads


class TwoStageDetector(OptimizedRCNN):
    """`GeneralizedRCNN` with optimized modules, ignore regions and image-level labels."""

    spec = RCNN_SPEC

    @configurable
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        prepare_module(self)
        register_ignore_region_hooks(self)
        register_image_label_hooks(self)


@META_ARCH_REGISTRY.register()
class CenterNet2(TwoStageDetector):
    """A probabilistic two-stage detector: by default, `CenterNet` and `CustomCascadeROIHeads`."""

    @configurable
    def __init__(self, *, backbone: Backbone, num_classes: int = 80, **kwargs: Any) -> None:
        """The defaults are those of CenterNet2_R50_1x.

        Args:
            backbone: a feature pyramid. The default stages run on all of its outputs.
            num_classes: of the default RoI heads.
            kwargs: the other arguments of `GeneralizedRCNN`, all optional: `proposal_generator`,
                `roi_heads`, `pixel_mean`, `pixel_std`, `input_format` and `vis_period`.
        """
        if "proposal_generator" not in kwargs:
            kwargs["proposal_generator"] = CenterNet(**get_pyramid_kwargs(backbone))
        if "roi_heads" not in kwargs:
            pyramid_kwargs = get_pyramid_kwargs(backbone)
            kwargs["roi_heads"] = CustomCascadeROIHeads(num_classes=num_classes, **pyramid_kwargs)
        defaults = {"pixel_mean": PIXEL_MEAN, "pixel_std": PIXEL_STD}
        super().__init__(backbone=backbone, **defaults | kwargs)
        is_logit = getattr(self.proposal_generator, "objectness_is_logit", True)
        for module in self.roi_heads.modules():
            if isinstance(module, BoxPredictor):
                module.objectness_is_logit = is_logit
