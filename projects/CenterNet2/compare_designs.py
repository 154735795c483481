"""Train Cascade R-CNN and the three CenterNet designs on one dataset, and tabulate the results."""

import argparse
import time
from pathlib import Path

from tabulate import tabulate

import centernet2
from centernet2.errors import exit_on_error

NO_FUSION = ["MODEL.ROI_BOX_HEAD.MULT_PROPOSAL_SCORE", False]
# Each config, with the test-time overrides under which its run is evaluated.
DESIGNS = {
    "CascadeRCNN_R50_1x": {"": []},
    "CenterNet-FPN_R50_1x": {"": []},
    "CenterNet2-F_R50_1x": {"": []},
    "CenterNet2_R50_1x": {"": [], " without score fusion": NO_FUSION},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=float, default=12)
    parser.add_argument("--output", type=Path, default=Path("runs/designs"))
    parser.add_argument("opts", metavar="KEY VALUE", nargs="*")
    args = parser.parse_intermixed_args()

    rows = []
    for config, variants in DESIGNS.items():
        run = centernet2.train(
            args.data,
            config,
            output=args.output / config,
            epochs=args.epochs,
            resume=(args.output / config / "model_last.pth").is_file(),
            opts=args.opts,
        )
        for label, opts in variants.items():
            detector = centernet2.Detector.load(run, opts=opts)
            start_time = time.perf_counter()
            metrics = centernet2.evaluate(detector, args.data)["bbox"]
            rows.append(
                [config + label, metrics["AP"], metrics["AP50"], time.perf_counter() - start_time]
            )
    print(tabulate(rows, ["Design", "AP", "AP50", "Evaluation (s)"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    with exit_on_error():
        main()
