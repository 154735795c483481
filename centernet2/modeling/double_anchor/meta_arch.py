"""The Double Anchor R-CNN meta-architecture."""

from dataclasses import replace
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone

from centernet2.errors import ConfigError
from centernet2.modeling.defaults import PIXEL_MEAN, PIXEL_STD, get_pyramid_kwargs
from centernet2.modeling.double_anchor.roi_heads import PairROIHeads
from centernet2.modeling.double_anchor.rpn import DoubleAnchorRPN, PairRPN
from centernet2.modeling.postprocessing import postprocess_detections
from centernet2.modeling.two_stage.meta_arch import TwoStageDetector


@META_ARCH_REGISTRY.register()
class DoubleAnchorRCNN(TwoStageDetector):
    """Its detections also have `pred_head_boxes`. Full-body boxes may extend beyond the image."""

    spec = replace(TwoStageDetector.spec, supports_masks=False, has_head_boxes=True)

    @configurable
    def __init__(self, *, backbone: Backbone, num_classes: int = 1, **kwargs: Any) -> None:
        """The defaults are those of DoubleAnchor_R50_CrowdHuman.

        Args:
            backbone: a feature pyramid, usually P2 to P6. The default RPN runs on all of its
                levels, and the default RoI heads pool from all but the coarsest.
            num_classes: of the default RoI heads.
            kwargs: the other arguments of `GeneralizedRCNN`, all optional: `proposal_generator`,
                `roi_heads`, `pixel_mean`, `pixel_std`, `input_format` and `vis_period`.
        """
        if "proposal_generator" not in kwargs:
            kwargs["proposal_generator"] = DoubleAnchorRPN(
                head_body=PairRPN(head_is_principal=True, **get_pyramid_kwargs(backbone)),
                body_head=PairRPN(head_is_principal=False, **get_pyramid_kwargs(backbone)),
            )
        if "roi_heads" not in kwargs:
            pyramid = get_pyramid_kwargs(backbone)
            pyramid |= {key: pyramid[key][:-1] for key in ("in_features", "strides")}
            kwargs["roi_heads"] = PairROIHeads(num_classes=num_classes, **pyramid)
        defaults = {"pixel_mean": PIXEL_MEAN, "pixel_std": PIXEL_STD}
        super().__init__(backbone=backbone, **defaults | kwargs)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        kwargs = super().from_config(cfg)
        if not (
            isinstance(kwargs["proposal_generator"], DoubleAnchorRPN)
            and isinstance(kwargs["roi_heads"], PairROIHeads)
        ):
            raise ConfigError(
                "DoubleAnchorRCNN requires MODEL.PROPOSAL_GENERATOR.NAME DoubleAnchorRPN and "
                "MODEL.ROI_HEADS.NAME PairROIHeads."
            )
        return kwargs

    def inference(
        self,
        batched_inputs: list[dict[str, Any]],
        detected_instances: Any = None,
        do_postprocess: bool = True,
    ) -> Any:
        """As `GeneralizedRCNN.inference`, but rescales head boxes too and does not clip."""
        results = super().inference(batched_inputs, detected_instances, do_postprocess=False)
        return postprocess_detections(results, batched_inputs) if do_postprocess else results

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        if self.training and not all(
            inputs["instances"].has("gt_head_boxes") for inputs in batched_inputs
        ):
            raise ConfigError(
                "DoubleAnchorRCNN requires `gt_head_boxes`; train with centernet2.engine.Trainer."
            )
        return super().forward(batched_inputs)
