"""The R-FCN meta-architecture."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import META_ARCH_REGISTRY, Backbone
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead

from centernet2.errors import ConfigError
from centernet2.modeling.defaults import PIXEL_STD
from centernet2.modeling.rfcn.roi_heads import PositionSensitiveROIHeads
from centernet2.modeling.two_stage.meta_arch import TwoStageDetector


@META_ARCH_REGISTRY.register()
class RFCN(TwoStageDetector):
    """Any backbone and proposal generator, followed by `PositionSensitiveROIHeads`."""

    @configurable
    def __init__(self, *, backbone: Backbone, num_classes: int = 80, **kwargs: Any) -> None:
        """The defaults are the paper's for COCO, as in RFCN_R50_COCO.

        Args:
            backbone: the default RPN reads its `res4`, and the default RoI heads its `res5`, which
                the paper dilates to stride 16.
            num_classes: of the default RoI heads.
            kwargs: the other arguments of `GeneralizedRCNN`, all optional: `proposal_generator`,
                `roi_heads`, `pixel_mean`, `pixel_std`, `input_format` and `vis_period`.
        """
        shapes = backbone.output_shape()
        if "proposal_generator" not in kwargs:
            kwargs["proposal_generator"] = _build_default_rpn(shapes["res4"])
        if "roi_heads" not in kwargs:
            res5 = shapes["res5"]
            kwargs["roi_heads"] = PositionSensitiveROIHeads(
                num_classes=num_classes, in_channels=res5.channels, strides=[res5.stride]
            )
        defaults = {"pixel_mean": (102.9801, 115.9465, 122.7717), "pixel_std": PIXEL_STD}
        super().__init__(backbone=backbone, **defaults | kwargs)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        kwargs = super().from_config(cfg)
        if not isinstance(kwargs["roi_heads"], PositionSensitiveROIHeads):
            raise ConfigError("RFCN requires MODEL.ROI_HEADS.NAME PositionSensitiveROIHeads.")
        return kwargs


def _build_default_rpn(res4: ShapeSpec) -> RPN:
    return RPN(
        in_features=["res4"],
        head=StandardRPNHead(in_channels=res4.channels, num_anchors=12, conv_dims=[512]),
        anchor_generator=DefaultAnchorGenerator(
            sizes=[64, 128, 256, 512], aspect_ratios=[0.5, 1, 2], strides=[res4.stride], offset=0
        ),
        anchor_matcher=Matcher([0.3, 0.7], [0, -1, 1], allow_low_quality_matches=True),
        box2box_transform=Box2BoxTransform((10, 10, 5, 5)),
        batch_size_per_image=256,
        positive_fraction=0.5,
        pre_nms_topk=(6000, 6000),
        post_nms_topk=(300, 300),
        min_box_size=16,
        anchor_boundary_thresh=0,
        smooth_l1_beta=0.1111,
    )
