"""The keypoint-triplet meta-architecture, with its flip and multi-scale testing."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, Backbone, build_backbone
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from centernet2.config import validate_no_box_predictor_keys
from centernet2.errors import ConfigError
from centernet2.modeling.ignore_regions import get_ignore_regions, register_ignore_region_hooks
from centernet2.modeling.parameter_usage import freeze_unused_parameters
from centernet2.modeling.postprocessing import postprocess_detections
from centernet2.modeling.prepare import prepare_module
from centernet2.modeling.spec import DetectorSpec
from centernet2.modeling.triplets.branch import CENTER, CORNERS
from centernet2.modeling.triplets.decode import (
    CornerPairs,
    Keypoints,
    clip_to_image,
    compute_center_scores,
    pair_corners,
)
from centernet2.modeling.triplets.head import TripletHead
from centernet2.modeling.triplets.padding import CenteredImageList
from centernet2.ops.nms_ops import apply_soft_nms
from centernet2.ops.soft_nms import soft_nms
from centernet2.ops.static_shapes import filter_by_mask, make_vector


@META_ARCH_REGISTRY.register()
class KeypointTriplets(nn.Module):
    """Detects boxes as keypoint triplets, with the inputs and outputs of `GeneralizedRCNN`.

    At inference, an input may also have "centers": [M, 3] rows of x, y and class, in the pixels of
    its "image". They replace the predicted centers, with a score of 1.

    Attributes:
        center_probability: the mean probability at the last training batch's keypoints.
    """

    spec = DetectorSpec(
        num_classes_key="MODEL.TRIPLETS.NUM_CLASSES",
        score_threshold_key="MODEL.TRIPLETS.SCORE_THRESH_TEST",
        limits_per_object={"MODEL.TRIPLETS.TOP_K": 3, "MODEL.TRIPLETS.MAX_PAIRS": 50},
        head_prefixes=("keypoint_heads.",),
        supports_static_shapes=True,
        has_builtin_tta=True,
        accepts_true_centers=True,
    )
    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        backbone: Backbone,
        num_classes: int = 80,
        in_features: Sequence[str] | None = None,
        norm: str = "BN",
        cascade_pooling: bool = True,
        center_pooling: bool = True,
        use_central_region: bool = True,
        pixel_mean: Sequence[float] = (104.0136177, 114.0342201, 119.9165933),
        pixel_std: Sequence[float] = (73.6027614, 69.8908182, 70.9150793),
        pull_weight: float = 0.6,
        push_weight: float = 0.6,
        num_keypoints: int = 70,
        num_pairs: int = 1000,
        max_embedding_distance: float = 0.5,
        test_flip: bool = True,
        test_multi_scale: bool = False,
        test_scales: Sequence[float] = (0.6, 1.0, 1.2, 1.5, 1.8),
        test_score_thresh: float = 0.001,
        test_topk_per_image: int = 100,
    ) -> None:
        """The defaults, with `backbone=Hourglass()`, give the paper's CenterNet-52.

        Args:
            backbone: usually with outputs at stride 4.
            num_classes: K.
            in_features: the backbone outputs that each get a head; None for all. Every head is
                trained, and the last one predicts.
            norm: of the pooling modules, a name for Detectron2's `get_norm`.
            cascade_pooling, center_pooling: use cascade corner pooling, and center pooling.
            use_central_region: require a center keypoint in each box. False gives CornerNet.
            pixel_mean, pixel_std: the input normalization; by default COCO's, in BGR order.
            pull_weight, push_weight: of the embedding losses, which are averaged over images.
            num_keypoints, num_pairs: the keypoints of each type, and the boxes, kept per view.
            max_embedding_distance: the maximum difference between a box's corner embeddings.
            test_flip: also run the horizontally flipped image.
            test_multi_scale, test_scales: run the image at each scale, and merge boxes in soft-NMS.
            test_score_thresh, test_topk_per_image: the score threshold and maximum detections.
        """
        super().__init__()
        shapes = backbone.output_shape()
        self.in_features = list(shapes if in_features is None else in_features)
        if not self.in_features or not set(self.in_features) <= shapes.keys():
            raise ConfigError(
                f"MODEL.TRIPLETS.IN_FEATURES must be in {list(shapes)}, not {in_features}."
            )
        if min(num_keypoints, num_pairs, min(test_scales, default=0)) <= 0:
            raise ConfigError(
                "MODEL.TRIPLETS.TOP_K, MAX_PAIRS and AUG_SCALES must be positive, not "
                f"{num_keypoints}, {num_pairs} and {test_scales}."
            )
        self.backbone = backbone
        head_args = norm, num_classes, cascade_pooling, center_pooling, use_central_region
        self.keypoint_heads: Any = nn.ModuleList(
            TripletHead(shapes[name].channels, *head_args) for name in self.in_features
        )
        for name, values in (("pixel_mean", pixel_mean), ("pixel_std", pixel_std)):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)
        self.loss_weights = {"pull": pull_weight, "push": push_weight}
        self.num_keypoints, self.num_pairs = num_keypoints, num_pairs
        self.max_embedding_distance = max_embedding_distance
        self.test_flip, self.test_scales = test_flip, test_scales
        self.test_multi_scale = test_multi_scale
        self.test_score_thresh: float | Tensor = test_score_thresh
        self.test_topk_per_image = test_topk_per_image
        self.center_probability: Tensor | None = None
        prepare_module(self)
        register_ignore_region_hooks(self)
        if shapes.keys() - self.in_features:
            freeze_unused_parameters(backbone, self.in_features)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        validate_no_box_predictor_keys(cfg)
        triplets_cfg = cfg.MODEL.TRIPLETS
        return {
            "backbone": build_backbone(cfg),
            "num_classes": triplets_cfg.NUM_CLASSES,
            "in_features": triplets_cfg.IN_FEATURES,
            "norm": triplets_cfg.NORM,
            "cascade_pooling": triplets_cfg.CASCADE_POOLING,
            "center_pooling": triplets_cfg.CENTRE_POOLING,
            "use_central_region": triplets_cfg.CENTRAL_REGION,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "pull_weight": triplets_cfg.PULL_WEIGHT,
            "push_weight": triplets_cfg.PUSH_WEIGHT,
            "num_keypoints": triplets_cfg.TOP_K,
            "num_pairs": triplets_cfg.MAX_PAIRS,
            "max_embedding_distance": triplets_cfg.EMBEDDING_THRESH,
            "test_flip": triplets_cfg.FLIP_TEST,
            "test_multi_scale": cfg.TEST.AUG.ENABLED,
            "test_scales": triplets_cfg.AUG_SCALES,
            "test_score_thresh": triplets_cfg.SCORE_THRESH_TEST,
            "test_topk_per_image": cfg.TEST.DETECTIONS_PER_IMAGE,
        }

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def forward(
        self, batched_inputs: list[dict[str, Any]]
    ) -> dict[str, Tensor] | list[dict[str, Instances]]:
        if self.training:
            return self.losses(batched_inputs)
        return self.inference(batched_inputs)

    def inference(self, batched_inputs: list[dict[str, Any]], do_postprocess: bool = True) -> Any:
        """As `GeneralizedRCNN.inference`.

        Returns:
            Per image, {"instances": ...} at the requested "height" and "width"; or, without
            `do_postprocess`, `Instances` in the pixels of its "image".
        """
        results = [self._inference_single_image(inputs) for inputs in batched_inputs]
        return postprocess_detections(results, batched_inputs) if do_postprocess else results

    def losses(self, batched_inputs: list[dict[str, Any]]) -> dict[str, Tensor]:
        """Return the weighted losses by name, averaged over the heads."""
        images = self.pad_images([inputs["image"] for inputs in batched_inputs])
        gt_instances = [inputs["instances"].to(self.device) for inputs in batched_inputs]
        gt_boxes = [instances.gt_boxes.tensor for instances in gt_instances]
        gt_classes = [instances.gt_classes for instances in gt_instances]
        regions, per_head = get_ignore_regions(gt_instances), []
        for head, x in zip(self.keypoint_heads, self.extract_features(images.tensor), strict=True):
            losses, self.center_probability = head.losses(
                x, images.project_boxes(gt_boxes, x), gt_classes, images.project_boxes(regions, x)
            )
            per_head.append(losses)
        return {
            f"loss_{name}": self.loss_weights.get(name, 1)
            * torch.stack([losses[name] for losses in per_head]).mean()
            for name in per_head[0]
        }

    def pad_images(self, images: Sequence[Tensor]) -> CenteredImageList:
        """Batch `images`, each [3, h, w], on the model's device at a size the backbone accepts."""
        strides = (self.backbone.output_shape()[name].stride for name in self.in_features)
        multiple = max(self.backbone.size_divisibility, *strides)
        images = [image.to(self.device) for image in images]
        return CenteredImageList.from_tensors(
            images, multiple, getattr(self.backbone, "size_offset", 0)
        )

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Normalize padded `images` [N, 3, height, width], and return each head's input."""
        features = self.backbone((images - self.pixel_mean) / self.pixel_std)
        return [features[name] for name in self.in_features]

    def _inference_single_image(self, inputs: dict[str, Any]) -> Instances:
        image = inputs["image"].to(self.device)
        boxes, corner_scores, classes, scores = self.predict_candidates(
            image, inputs.get("centers")
        )
        limits = self.test_score_thresh, self.test_topk_per_image
        if self.test_multi_scale:
            weights = corner_scores.repeat_interleave(2, dim=1)
            keep, scores, boxes = soft_nms(boxes, scores, classes, *limits, weights)
        else:
            keep, scores = apply_soft_nms(boxes, scores, classes, *limits)
            boxes = boxes[keep]
        size = image.shape[1], image.shape[2]
        return Instances(size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes[keep])

    @torch.no_grad()
    def predict_candidates(self, image: Tensor, gt_centers: Tensor | None = None) -> list[Tensor]:
        """Predict the boxes of `image` [3, h, w] before NMS, optionally from `gt_centers` [M, 3].

        Returns:
            Boxes [B, 4] in pixels, corner scores [B, 2], classes [B] and scores [B].
        """
        scales = self.test_scales if self.test_multi_scale else [1.0]
        # Centers are predicted only at the scale nearest to 1.
        _, center_scale = sorted((abs(scale - 1), scale) for scale in scales)[0]
        predicts_centers = gt_centers is None and CENTER in self.keypoint_heads[-1]
        per_scale = {
            scale: self._predict_at_scale(image, scale, predicts_centers and scale == center_scale)
            for scale in scales
        }
        pairs = CornerPairs.cat([scale_pairs for scale_pairs, _ in per_scale.values()])
        centers = per_scale[center_scale][1]
        if gt_centers is not None:
            rows = gt_centers.to(self.device)[None]
            centers = Keypoints(torch.ones_like(rows[..., 2]), rows[..., 2].long(), rows[..., :2])
        scores, boxes, corner_scores, classes = filter_by_mask(
            pairs.valid, pairs.corner_scores.mean(1), *pairs[:3]
        )
        if centers is not None:
            center_scores = compute_center_scores(boxes, classes, centers)
            scores, boxes, corner_scores, classes = filter_by_mask(
                center_scores > 0, (2 * scores + center_scores) / 3, boxes, corner_scores, classes
            )
        return [boxes, corner_scores, classes, scores]

    def _predict_at_scale(
        self, image: Tensor, scale: float, with_centers: bool
    ) -> tuple[CornerPairs, Keypoints | None]:
        """Run the resized `image` and its flip. The results are in the pixels of `image`."""
        if scale != 1:
            size = [max(int(side * scale), 1) for side in image.shape[1:]]
            image = F.interpolate(image[None].float(), size, mode="bilinear")[0]
        padded, head = self.pad_images([image]), self.keypoint_heads[-1]
        views = [padded.tensor, padded.tensor.flip(3)] if self.test_flip else [padded.tensor]
        x = self.extract_features(torch.cat(views))[-1]

        def convert_to_pixels(points: Tensor) -> Tensor:
            """Convert [N, T, 2] from feature coordinates, undoing the second view's flip."""
            negated = points[1:] * make_vector([-1, 1], points)
            unflipped = negated + make_vector([x.shape[3], 0], points)
            return torch.cat([points[:1], unflipped]) / padded.compute_scale(x) - padded.origins

        corners = [head.predict_keypoints(name, x, self.num_keypoints) for name in CORNERS]
        pairs = pair_corners(corners[0], corners[1], self.max_embedding_distance, self.num_pairs)
        start, end = map(convert_to_pixels, pairs.boxes.split(2, dim=2))
        boxes = torch.cat([torch.minimum(start, end), torch.maximum(start, end)], dim=2)
        pairs = clip_to_image(pairs._replace(boxes=boxes), make_vector(image.shape[:0:-1], boxes))
        pairs = pairs._replace(boxes=pairs.boxes / scale)
        if not with_centers:
            return pairs, None
        centers = head.predict_keypoints(CENTER, x, self.num_keypoints)
        return pairs, centers._replace(points=convert_to_pixels(centers.points) / scale)
