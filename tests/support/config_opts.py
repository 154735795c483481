"""Config overrides, as `opts` lists, that several test modules use."""

# A ResNet with half a million parameters and all four stages. It needs no download.
TINY_BACKBONE = [
    "MODEL.DEVICE",
    "cpu",
    "MODEL.TIMM.NAME",
    "test_resnet",
    "MODEL.TIMM.PRETRAINED",
    False,
]
# Without scale jitter and flips, a model overfits the training images in few iterations.
NO_AUGMENTATION = ["INPUT.SCALE_RANGE", (1.0, 1.0), "INPUT.RANDOM_FLIP", "none"]
# The model of the `trained` fixture, on top of CenterNet2_demo.
TRAINED_MODEL = [*TINY_BACKBONE, "MODEL.FPN.OUT_CHANNELS", 32, "MODEL.ROI_BOX_HEAD.FC_DIM", 64]
ONE_STAGE = [
    *("MODEL.META_ARCHITECTURE", "CenterNetDetector", "MODEL.CENTERNET.ONLY_PROPOSAL", False),
    *("MODEL.ROI_BOX_HEAD.MULT_PROPOSAL_SCORE", False),
]
# On top of CenterNet2_demo, for tests of the training loop whose model need not learn.
TINY_RUN = [
    *TINY_BACKBONE,
    *("SEED", 0, "MODEL.MASK_ON", False, "MODEL.FPN.OUT_CHANNELS", 32),
    *("MODEL.ROI_BOX_HEAD.FC_DIM", 16, "INPUT.TRAIN_SIZE", 64, "SOLVER.IMS_PER_BATCH", 2),
    *("TEST.EVALUATIONS", 1),
]
