"""The one-stage CenterNet meta-architecture."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import Instances
from torch import Tensor, nn

from centernet2.config import validate_no_box_predictor_keys
from centernet2.modeling.centernet.proposal_generator import CenterNet
from centernet2.modeling.defaults import PIXEL_MEAN, PIXEL_STD, get_pyramid_kwargs
from centernet2.modeling.ignore_regions import register_ignore_region_hooks
from centernet2.modeling.postprocessing import postprocess_detections
from centernet2.modeling.prepare import prepare_module
from centernet2.modeling.preprocessing import preprocess_images
from centernet2.modeling.spec import PROPOSAL_LIMITS_PER_OBJECT, DetectorSpec


@META_ARCH_REGISTRY.register()
class CenterNetDetector(nn.Module):
    """A backbone and the `CenterNet` dense head, with the inputs and outputs of `RetinaNet`."""

    spec = DetectorSpec(
        num_classes_key="MODEL.CENTERNET.NUM_CLASSES",
        score_threshold_key="MODEL.CENTERNET.INFERENCE_TH",
        nms_threshold_key="MODEL.CENTERNET.NMS_TH_TEST",
        max_detections_key="MODEL.CENTERNET.POST_NMS_TOPK_TEST",
        limits_per_object=PROPOSAL_LIMITS_PER_OBJECT,
        supports_static_shapes=True,
    )
    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        num_classes: int = 80,
        proposal_generator: CenterNet | None = None,
        pixel_mean: Sequence[float] = PIXEL_MEAN,
        pixel_std: Sequence[float] = PIXEL_STD,
    ) -> None:
        """The defaults are those of CenterNet-FPN_R50_1x.

        Args:
            backbone: a feature pyramid. The default dense head runs on all of its outputs.
            num_classes: of the default dense head.
            proposal_generator: replaces the default dense head.
            pixel_mean, pixel_std: the input normalization per channel; by default for BGR.
        """
        super().__init__()
        self.backbone = prepare_module(backbone)
        self.proposal_generator = proposal_generator or CenterNet(
            num_classes=num_classes, **get_pyramid_kwargs(backbone)
        )
        # Saved with the weights, as in the official checkpoints.
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).float().view(-1, 1, 1))
        self.register_buffer("pixel_std", torch.tensor(pixel_std).float().view(-1, 1, 1))
        register_ignore_region_hooks(self)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        validate_no_box_predictor_keys(cfg)
        backbone = build_backbone(cfg)
        return {
            "backbone": backbone,
            "proposal_generator": CenterNet(cfg, backbone.output_shape()),
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def test_score_thresh(self) -> float | Tensor:
        """The decoder's heatmap threshold, converted to a threshold on the final score."""
        return self.proposal_generator.test_decoder.score_thresh**self._score_exponent

    @test_score_thresh.setter
    def test_score_thresh(self, score: float | Tensor) -> None:
        min_score = score.min() if isinstance(score, Tensor) else score
        self.proposal_generator.test_decoder.score_thresh = min_score ** (1 / self._score_exponent)

    @property
    def test_topk_per_image(self) -> int:
        return self.proposal_generator.test_decoder.post_nms_topk

    @test_topk_per_image.setter
    def test_topk_per_image(self, max_detections: int) -> None:
        self.proposal_generator.test_decoder.post_nms_topk = max_detections

    @property
    def _score_exponent(self) -> float:
        return 1.0 if self.proposal_generator.centernet_head.agn_hm is None else 0.5

    preprocess_image = preprocess_images

    def forward(
        self, batched_inputs: list[dict[str, Any]]
    ) -> dict[str, Tensor] | list[dict[str, Instances]]:
        """Return the losses in training, and the result of `inference` otherwise."""
        if not self.training:
            return self.inference(batched_inputs)
        images = self.preprocess_image(batched_inputs)
        gt_instances = [item["instances"].to(self.device) for item in batched_inputs]
        return self.proposal_generator(images, self.backbone(images.tensor), gt_instances)[1]

    def inference(self, batched_inputs: list[dict[str, Any]], do_postprocess: bool = True) -> Any:
        """Detect objects in `batched_inputs`, as `GeneralizedRCNN.inference` does.

        Returns:
            Per image, {"instances": ...} at the requested "height" and "width"; or, without
            `do_postprocess`, `Instances` in the pixels of its "image".
        """
        images = self.preprocess_image(batched_inputs)
        results = self.proposal_generator(images, self.backbone(images.tensor))[0]
        return postprocess_detections(results, batched_inputs) if do_postprocess else results
