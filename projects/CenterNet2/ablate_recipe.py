"""Remove each part of the default fine-tuning recipe in turn, at an equal number of epochs."""

from centernet2.api.ablation import run_ablation

VARIANTS = {
    "default": [],
    "adamw": ["SOLVER.OPTIMIZER", "AdamW", "SOLVER.BASE_LR", 0.002],
    "no-prototypes": ["MODEL.ROI_HEADS.PROTOTYPES", False],
    "no-detail": ["MODEL.VIT.DETAIL_NAME", ""],
    "last-block": ["MODEL.VIT.OUT_BLOCKS", (11,)],
}

if __name__ == "__main__":
    run_ablation(
        __doc__, VARIANTS, [["AP", "AP50", "AP75"]], config="CenterNet2_S", output="output/recipe"
    )
