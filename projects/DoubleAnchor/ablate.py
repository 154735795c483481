"""Add the components to Faster R-CNN one by one, and evaluate each model with each NMS variant."""

import centernet2
from centernet2 import Detector
from centernet2.api.ablation import run_ablation
from centernet2.api.train import Run
from centernet2.modeling.spec import has_head_boxes

PREFIX = "MODEL.DOUBLE_ANCHOR."
VARIANTS = {
    "faster-rcnn": [
        *("MODEL.META_ARCHITECTURE", "GeneralizedRCNN"),
        *("MODEL.PROPOSAL_GENERATOR.NAME", "RPN", "MODEL.ROI_HEADS.NAME", "CustomROIHeads"),
    ],
    "double-anchor": [PREFIX + "CROSSOVER", False, PREFIX + "AGGREGATE", False],
    "crossover": [PREFIX + "AGGREGATE", False],
    "aggregation": [],
}
NMS_VARIANTS = {
    "plain": [PREFIX + "JOINT_NMS", False],
    "soft": [PREFIX + "JOINT_NMS", False, "MODEL.ROI_HEADS.SOFT_NMS", True],
    "joint": [],
}
METRIC_KEYS = ("MR", "AP", "JI")


def evaluate_nms_variants(run: Run, data: str) -> dict[str, float | None]:
    """Return the CrowdHuman metrics of `run` for each NMS variant that applies to it."""
    metrics = {}
    for name, opts in NMS_VARIANTS.items():
        detector = Detector.load(run, opts=opts)
        if name != "joint" or has_head_boxes(detector.cfg):
            for task, task_metrics in centernet2.evaluate(detector, data, crowd=True).items():
                prefix = "head " if task == "head" else ""
                metrics |= {f"{prefix}{key}, {name}": task_metrics[key] for key in METRIC_KEYS}
    return metrics


if __name__ == "__main__":
    tables = [[f"{key}, {name}" for name in NMS_VARIANTS] for key in METRIC_KEYS]
    tables.append([f"head {key}, joint" for key in METRIC_KEYS])
    run_ablation(
        __doc__,
        VARIANTS,
        tables,
        config="DoubleAnchor_R18_small",
        output="runs/double_anchor",
        metric_fn=evaluate_nms_variants,
    )
