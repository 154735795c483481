"""The config keys of Detic's cascade models, with Detic's names."""

from detectron2.config import CfgNode


def add_detic_keys(cfg: CfgNode) -> None:
    """Add the keys to `cfg`, which must already have `MODEL.TIMM`."""
    head_cfg = cfg.MODEL.ROI_BOX_HEAD

    # --- The classifier of DeticCascadeROIHeads ---
    head_cfg.USE_ZEROSHOT_CLS = False  # Classify by the cosine to each class's embedding.
    head_cfg.ZEROSHOT_WEIGHT_DIM = 512
    head_cfg.NORM_TEMP = 50.0  # The logit at a cosine of 1.
    # For training, a NumPy file of embeddings [K, D]. If empty, they follow from the class names;
    # with "rand" they are then trained too. Inference takes them from the checkpoint.
    head_cfg.ZEROSHOT_WEIGHT_PATH = ""
    cfg.MODEL.DYNAMIC_CLASSIFIER = False  # The federated loss, as the I21k configs select it,
    cfg.MODEL.NUM_SAMPLE_CATS = 50  # and its number of classes per iteration.
    cfg.MODEL.ROI_HEADS.ONE_CLASS_PER_PROPOSAL = False  # Detect only each RoI's best class.
    cfg.TEST.VOCABULARY = ""  # If set, `Detector.load` passes it to `set_vocabulary`.
    cfg.MODEL.RESET_CLS_TESTS = False  # `train_net.py --eval-only` evaluates each of DATASETS.TEST
    cfg.MODEL.TEST_CLASSIFIERS = ()  # with the embeddings in one of these NumPy files.

    # --- Image-level labels, for any cascade ---
    cfg.DATASETS.IMAGE_LABELS = ()  # Directories with one subdirectory of images per class.
    head_cfg.IMAGE_LABEL_LOSS = "max_size"  # The only value: classify the largest RoI.
    head_cfg.IMAGE_LOSS_WEIGHT = 0.1
    head_cfg.WS_NUM_PROPS = 128  # That RoI is selected among this many proposals.
    # In these lists, the first entry is for images with boxes, and the second for the others.
    cfg.DATALOADER.DATASET_RATIO = [1, 1]  # Their relative numbers in each iteration.
    cfg.DATALOADER.DATASET_INPUT_SIZE = [640, 640]  # Their relative sizes.
    cfg.DATALOADER.DATASET_INPUT_SCALE = [[0.1, 2.0], [0.5, 1.25]]  # Only the second is read.
    cfg.DATALOADER.USE_RFS = [False, False]  # Whether "MultiDatasetSampler" uses repeat factors.

    # --- Backbones ---
    cfg.MODEL.TIMM.BASE_NAME = ""  # If set, it replaces NAME, and selects Detic's tensor names.
    cfg.MODEL.TIMM.OUT_LEVELS = (3, 4, 5)  # It then outputs timm's feature L - 1 as "layerL".
    cfg.MODEL.SWIN = CfgNode()
    cfg.MODEL.SWIN.SIZE = "T"  # "T", "S", "B", "B-22k", "B-22k-384", "L-22k" or "L-22k-384".
    cfg.MODEL.SWIN.OUT_FEATURES = (1, 2, 3)  # Stage i is "swin{i}", at stride 2 ** (i + 2).

    # Accepted so that Detic's files load. Nothing reads them.
    cfg.update(WITH_IMAGE_LABELS=False, FP16=False, EVAL_PROPOSAL_AR=False)
    cfg.MODEL.TEST_NUM_CLASSES = ()
    cfg.SOLVER.USE_CUSTOM_SOLVER = False
    cfg.DATALOADER.update(DATASET_BS=(), DATASET_ANN=(), USE_DIFF_BS_SIZE=False)
    cfg.DATALOADER.update(MULTI_DATASET_GROUPING=False, USE_TAR_DATASET=False)
