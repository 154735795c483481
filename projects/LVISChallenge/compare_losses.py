"""Train one model per class loss and seed on a dataset, and tabulate the metrics."""

import centernet2
from centernet2.api.ablation import run_ablation
from centernet2.api.train import Run

LOSS = "MODEL.ROI_BOX_HEAD.CLASS_LOSS"
LOSSES = {
    "softmax": [LOSS, "softmax"],
    "sigmoid": [LOSS, "sigmoid"],
    "equalization": [LOSS, "equalization"],
    "federated": [LOSS, "federated"],
    "federated-labels": [LOSS, "federated", "MODEL.ROI_BOX_HEAD.FED_LOSS_IMAGE_LABELS", True],
    "seesaw": [LOSS, "seesaw"],
}
COLUMNS = ("AP", "APr", "APc", "APf", "AP-fixed", "APr-fixed")


def compute_metrics(run: Run, data: str) -> dict[str, float | None]:
    """Return the box metrics of `run`, with AP-fixed and APr-fixed on `data`."""
    fixed = centernet2.evaluate(run, data, fixed=True)["bbox"]
    return run.scores["bbox"] | {f"{key}-fixed": fixed.get(key) for key in ("AP", "APr")}


if __name__ == "__main__":
    run_ablation(
        __doc__, LOSSES, [COLUMNS], config=None, output="runs/losses", metric_fn=compute_metrics
    )
