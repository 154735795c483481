"""Add the three components to CornerNet one by one, and tabulate AP and both error analyses."""

import centernet2
from centernet2.api.ablation import run_ablation
from centernet2.api.train import Run


def disable_components(*components: str) -> list[object]:
    return [item for name in components for item in (f"MODEL.TRIPLETS.{name}", False)]


VARIANTS = {
    "corners": disable_components("CENTRAL_REGION", "CASCADE_POOLING"),
    "corners-cascade": disable_components("CENTRAL_REGION"),
    "central-region": disable_components("CENTRE_POOLING", "CASCADE_POOLING"),
    "centre-pooling": disable_components("CASCADE_POOLING"),
    "full": [],
}
AP_KEYS = ("AP", "AP50", "AP75", "APs", "APm", "APl")
FALSE_DISCOVERY_KEYS = ("FD", "FD5", "FD25", "FD50", "FDs", "FDm", "FDl")
GT_CENTER_KEYS = tuple(f"{key} (true centres)" for key in AP_KEYS)


def compute_metrics(run: Run, data: str) -> dict[str, float | None]:
    """Return AP and false-discovery rates, and AP with ground-truth centers."""
    metrics = centernet2.evaluate(run, data, false_discovery=True)["bbox"]
    gt_center_metrics = centernet2.evaluate(run, data, true_centres=True)["bbox"]
    return metrics | {
        name: gt_center_metrics[key] for name, key in zip(GT_CENTER_KEYS, AP_KEYS, strict=True)
    }


if __name__ == "__main__":
    run_ablation(
        __doc__,
        VARIANTS,
        [AP_KEYS, FALSE_DISCOVERY_KEYS, GT_CENTER_KEYS],
        config="Triplets_R18_small",
        output="runs/triplets",
        metric_fn=compute_metrics,
    )
