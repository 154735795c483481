"""`DetectorSpec`: the capabilities and config keys that a meta-architecture declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN, RetinaNet

from centernet2.config import get_value
from centernet2.errors import ConfigError

PROPOSAL_LIMITS_PER_OBJECT = {
    f"MODEL.{generator}.{stage}_NMS_TOPK_{mode}": count
    # An object activates many anchors, but at most 3x3 heatmap locations.
    for generator, pre_nms_count in (("CENTERNET", 9), ("RPN", 40))
    for stage, count in (("PRE", pre_nms_count), ("POST", 4))
    for mode in ("TRAIN", "TEST")
}


@dataclass(frozen=True, kw_only=True)
class DetectorSpec:
    """A meta-architecture declares one as its class attribute `spec`, which subclasses inherit.

    The model also defines `inference(batched_inputs, do_postprocess)`, as `GeneralizedRCNN` does.

    Attributes:
        num_classes_key, score_threshold_key, nms_threshold_key, max_detections_key: the dotted
            config keys of these test settings. NMS also merges tiles and augmented views.
        limits_per_object: config keys that limit candidates or detections, each with the number
            that one object needs. Auto-configuration raises them to suit the densest image.
        head_prefixes: the tensor name prefixes that only a detector's checkpoint has.
        supports_masks: whether MODEL.MASK_ON adds instance segmentation.
        supports_static_shapes: whether the model's shapes can be independent of image content,
            with a score of -inf for padding rows. Export and CUDA graphs require this.
        has_head_boxes: whether each object has a head box beside its body box.
        has_builtin_tta: whether the model flips and rescales within its own forward pass.
        accepts_true_centers: whether an input's "centers" replace the predicted center keypoints.
    """

    num_classes_key: str = "MODEL.ROI_HEADS.NUM_CLASSES"
    score_threshold_key: str = "MODEL.ROI_HEADS.SCORE_THRESH_TEST"
    nms_threshold_key: str = "MODEL.ROI_HEADS.NMS_THRESH_TEST"
    max_detections_key: str = "TEST.DETECTIONS_PER_IMAGE"
    limits_per_object: Mapping[str, int] = field(default_factory=dict)
    head_prefixes: tuple[str, ...] = ("proposal_generator.", "roi_heads.")
    supports_masks: bool = False
    supports_static_shapes: bool = False
    has_head_boxes: bool = False
    has_builtin_tta: bool = False
    accepts_true_centers: bool = False

    @property
    def data_dependent_keys(self) -> tuple[str, ...]:
        """The keys of this architecture that auto-configuration derives from the dataset."""
        return self.num_classes_key, *self.limits_per_object


RCNN_SPEC = DetectorSpec(
    limits_per_object=PROPOSAL_LIMITS_PER_OBJECT, supports_masks=True, supports_static_shapes=True
)
_DETECTRON2_SPECS = {
    GeneralizedRCNN: RCNN_SPEC,
    RetinaNet: DetectorSpec(
        num_classes_key="MODEL.RETINANET.NUM_CLASSES",
        score_threshold_key="MODEL.RETINANET.SCORE_THRESH_TEST",
        nms_threshold_key="MODEL.RETINANET.NMS_THRESH_TEST",
        head_prefixes=("head.cls_score.",),
    ),
}


def get_class_spec(model_class: object) -> DetectorSpec:
    """Return the `spec` of a meta-architecture, or else that of its Detectron2 base class."""
    if isinstance(spec := getattr(model_class, "spec", None), DetectorSpec):
        return spec
    bases = getattr(model_class, "__mro__", ())
    return next(
        (_DETECTRON2_SPECS[base] for base in bases if base in _DETECTRON2_SPECS), DetectorSpec()
    )


def get_detector_spec(cfg: CfgNode) -> DetectorSpec:
    """Return the spec of `cfg.MODEL.META_ARCHITECTURE`, or raise `ConfigError` if unknown."""
    name = cfg.MODEL.META_ARCHITECTURE
    if name not in META_ARCH_REGISTRY:
        raise ConfigError(
            f"MODEL.META_ARCHITECTURE '{name}' is not registered. Import the module that defines "
            f"it, or use one of: {', '.join(sorted(name for name, _ in META_ARCH_REGISTRY))}."
        )
    return get_class_spec(META_ARCH_REGISTRY.get(name))


def get_num_classes(cfg: CfgNode) -> int:
    """Return the number of classes that the model predicts."""
    return get_value(cfg, get_detector_spec(cfg).num_classes_key)


def has_head_boxes(cfg: CfgNode) -> bool:
    """Whether the model learns and predicts a head box with each body."""
    return get_detector_spec(cfg).has_head_boxes


def has_amodal_boxes(cfg: CfgNode) -> bool:
    """Whether the model's boxes may extend beyond the image."""
    return has_head_boxes(cfg) and not cfg.INPUT.VISIBLE_BODIES
