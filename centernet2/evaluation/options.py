"""The options that select the evaluation protocol and the optional metrics."""

import math
from dataclasses import dataclass, replace

from centernet2.errors import ConfigError
from centernet2.evaluation.ground_truth import GroundTruth
from centernet2.evaluation.limits import FIXED_LIMITS, DetectionLimits


@dataclass(frozen=True)
class EvalOptions:
    """Which protocol and which optional metrics to compute.

    Attributes:
        fixed: AP-fixed, which keeps each class's top 10,000 detections with no limit per image.
        boundary: also compute the Boundary AP of masks.
        false_discovery: also compute the boxes' false-discovery rates, 1 - AP at low IoU.
        crowd: use CrowdHuman's protocol, as a dataset with head boxes always does.
        fppi: in that protocol, the false positives per image of the operating point.
    """

    fixed: bool = False
    boundary: bool = False
    false_discovery: bool = False
    crowd: bool = False
    fppi: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.fppi < math.inf:
            raise ConfigError(f"`fppi` must be positive and finite, not {self.fppi}.")
        if self.fixed and self.crowd:
            raise ConfigError("AP-fixed cannot be combined with CrowdHuman's protocol.")

    def resolve(self, ground_truth: GroundTruth) -> "EvalOptions":
        """Return a copy with `crowd` enabled if `ground_truth` requires it."""
        return replace(self, crowd=self.crowd or ground_truth.is_crowd)

    def get_limits(self, ground_truth: GroundTruth) -> DetectionLimits:
        """Return the detection limits for these options and `ground_truth`."""
        if self.crowd:
            return DetectionLimits()
        return FIXED_LIMITS if self.fixed else ground_truth.limits


DEFAULT_EVAL_OPTIONS = EvalOptions()
