"""Train R-FCN with one component changed at a time, for equal epochs, and tabulate the AP."""

from centernet2.api.ablation import run_ablation

VARIANTS = {
    "default": [],
    "k3": ["MODEL.RFCN.BINS", 3],
    "k1": ["MODEL.RFCN.BINS", 1],
    "no-ohem": ["MODEL.RFCN.OHEM", False],
    "alternating": ["SOLVER.ALTERNATING", True],
}

if __name__ == "__main__":
    run_ablation(
        __doc__, VARIANTS, [("AP", "AP50", "AP75")], config="RFCN_R18_small", output="runs/rfcn"
    )
