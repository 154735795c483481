"""The keys that this package adds to Detectron2's config."""

import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.projects.point_rend import add_pointrend_config

from centernet2.config.detic import add_detic_keys


def get_default_config() -> CfgNode:
    """Return Detectron2's default config, with this package's keys."""
    cfg = get_cfg()
    add_centernet_config(cfg)
    return cfg


def add_centernet_config(cfg: CfgNode) -> None:
    """Add to `cfg` the official CenterNet2 keys and defaults, and this package's other keys."""
    if not torch.cuda.is_available():
        cfg.MODEL.DEVICE = "cpu"
    if "POINT_HEAD" not in cfg.MODEL:
        add_pointrend_config(cfg)
    cfg.MODEL.CENTERNET = _build_dense_head_node()
    cfg.MODEL.RFCN = _build_rfcn_node()
    cfg.MODEL.TRIPLETS = _build_triplet_node()
    cfg.MODEL.DOUBLE_ANCHOR = _build_double_anchor_node()
    cfg.MODEL.ROI_HEADS.SOFT_NMS = False  # Decay the scores of overlapping boxes, and keep them.
    # Rescore classes by class means of a frozen ViT's tokens. Needs build_vit_backbone.
    cfg.MODEL.ROI_HEADS.PROTOTYPES = False
    _add_box_head_keys(cfg.MODEL.ROI_BOX_HEAD)
    _add_backbone_keys(cfg.MODEL)
    _add_input_keys(cfg.INPUT)
    cfg.DATASETS.EXTRA = ()  # More training datasets, by path or name. Classes are matched by name.
    cfg.DATASETS.RENAME = ()  # [old, new] pairs of class names. Classes with one name are merged.
    cfg.DATASETS.DROP = ()  # Names of classes to treat as background.
    # Whether annotations follow the EXIF rotation: "apply", "ignore", or "auto" to infer it.
    cfg.DATASETS.EXIF = "auto"
    cfg.MODEL.AUTO_MASKS = False  # Auto-configuration sets MASK_ON if the dataset has masks.
    # With a frozen ViT on a CPU, training reuses augmented batches and their features.
    cfg.DATALOADER.FEATURE_CACHE = CfgNode()
    cfg.DATALOADER.FEATURE_CACHE.REPEATS = 8  # The mean uses of each batch; 1 for no cache.
    cfg.DATALOADER.FEATURE_CACHE.MAX_GIGABYTES = 3.0  # Per process.
    _add_solver_keys(cfg.SOLVER)
    cfg.TEST.TILE = CfgNode()
    cfg.TEST.TILE.ENABLED = False  # Detect in overlapping tiles of a large image.
    cfg.TEST.TILE.SIZE = 0  # The tile size in image pixels; 0 for INPUT.MIN_SIZE_TEST.
    cfg.TEST.TILE.LEVELS = 1  # Each further level has tiles of 4 times the side, for large objects.
    cfg.TEST.AMP = False  # Predict in mixed precision, which changes the scores a little.
    cfg.TEST.COMPILE = False  # Predict through `torch.compile`. The first images take minutes.
    # Use the Triton kernels, and replay one CUDA graph per padded input size. True raises where
    # that is not possible. None runs eagerly there, and for a user's modules or hooks.
    cfg.TEST.CUDA_GRAPHS = False
    cfg.TEST.BATCH_SIZE = 0  # Images, frames or tiles per forward pass; 0 for the device's default.
    cfg.TEST.EVALUATIONS = 1  # With EVAL_PERIOD 0, the number of evenly spaced evaluations.
    cfg.TEST.AP_FIXED = False  # Keep each class's top 10,000 detections, with no per-image limit.
    cfg.TEST.BOUNDARY_AP = False  # Also compute Boundary AP.
    cfg.TEST.FALSE_DISCOVERY = False  # Also compute the boxes' false-discovery rates.
    cfg.TEST.CROWD = False  # Use CrowdHuman's protocol, as data with head boxes always does.
    add_detic_keys(cfg)
    # Accepted so that official files load. Nothing reads them.
    cfg.update(DEBUG=False, SAVE_DEBUG=False, SAVE_PTH=False, VIS_THRESH=0.3, DEBUG_SHOW_NAME=False)


def _build_dense_head_node() -> CfgNode:
    node = CfgNode()

    # --- Network ---
    node.NUM_CLASSES = 80  # Of the class heatmap; unused with ONLY_PROPOSAL.
    node.IN_FEATURES = ["p3", "p4", "p5", "p6", "p7"]  # The backbone outputs to detect on.
    node.FPN_STRIDES = [8, 16, 32, 64, 128]  # Their strides.
    node.NUM_SHARE_CONVS = 0  # Depth of the tower that feeds the next two.
    node.NUM_CLS_CONVS = 4  # Depth of the class tower.
    node.NUM_BOX_CONVS = 4  # Depth of the box tower.
    node.NORM = "GN"  # The towers' normalization: any of Detectron2's, or "".
    node.USE_DEFORMABLE = False  # Make each tower's last convolution deformable.
    node.PRIOR_PROB = 0.01  # The heatmaps' value before training.
    node.WITH_AGN_HM = False  # Also predict a class-agnostic heatmap.
    node.ONLY_PROPOSAL = False  # Drop the class branch and emit proposals. Needs WITH_AGN_HM.
    node.AS_PROPOSAL = False  # Keep the class branch and emit proposals.

    # --- Targets ---
    # Per level, the range of half diagonals in pixels that it detects.
    node.SOI = [[0, 80], [64, 160], [128, 320], [256, 640], [512, 10000000]]
    node.HM_MIN_OVERLAP = 0.8  # Sets a Gaussian's width from its box; higher is narrower.
    node.MIN_RADIUS = 4  # The minimum radius of a Gaussian, in pixels.
    node.MORE_POS = False  # Locations near a center are positives too
    node.MORE_POS_THRESH = 0.2  # if their box loss is below this
    node.MORE_POS_TOPK = 9  # and below the object's k-th smallest.

    # --- Losses ---
    node.POS_WEIGHT = 1.0  # Of the heatmap loss at positives.
    node.NEG_WEIGHT = 1.0  # Of the heatmap loss at all locations.
    node.REG_WEIGHT = 2.0  # Of the box loss.
    node.HM_FOCAL_ALPHA = 0.25  # Focal loss alpha; negative weights both terms by 1.
    node.HM_FOCAL_BETA = 4  # The exponent that down-weights negatives near a center.
    node.LOSS_GAMMA = 2.0  # Focal loss gamma.
    node.SIGMOID_CLAMP = 1e-4  # Probabilities in the loss stay this far from 0 and 1.
    node.IGNORE_HIGH_FP = -1.0  # If positive, negatives more confident than this are ignored.
    node.LOC_LOSS_TYPE = "giou"  # "giou", "linear_iou" or "iou".
    node.NOT_NORM_REG = True  # False weights each location's box loss by its heatmap target.
    node.NO_REDUCE = False  # Normalize by this rank's counts, not the mean over ranks.

    # --- Decoding ---
    node.INFERENCE_TH = 0.05  # The heatmap value that a candidate must exceed.
    node.CENTER_NMS = False  # Keep the maxima of 3x3 windows instead of running NMS.
    node.NOT_NMS = False  # Skip NMS.
    node.PRE_NMS_TOPK_TRAIN = node.PRE_NMS_TOPK_TEST = 1000  # Candidates per level.
    node.NMS_TH_TRAIN = node.NMS_TH_TEST = 0.6  # The IoU above which NMS suppresses.
    node.POST_NMS_TOPK_TRAIN = node.POST_NMS_TOPK_TEST = 100  # Boxes per image.
    return node


def _build_rfcn_node() -> CfgNode:
    node = CfgNode()
    node.BINS = 7  # The paper's k: an RoI has k x k bins, and each bin its score maps.
    node.CONV_DIM = 1024  # Channels of the convolution before the score maps.
    node.OHEM = True  # Train on the ROI_HEADS.BATCH_SIZE_PER_IMAGE RoIs with the highest loss.
    return node


def _build_triplet_node() -> CfgNode:
    node = CfgNode()
    node.NUM_CLASSES = 80
    # Backbone outputs, each with a separate head. All are trained, and the last one predicts.
    node.IN_FEATURES = ["stack1"]
    node.NORM = "BN"  # Of the pooling modules.
    node.CASCADE_POOLING = True  # Cascade corner pooling, which also pools inside the object.
    node.CENTRAL_REGION = True  # Require a center keypoint in a box's central region.
    node.CENTRE_POOLING = True  # Add the maxima of each location's row and column.
    # Of the embedding losses' mean over images. The original sums six images at 0.1.
    node.PULL_WEIGHT = node.PUSH_WEIGHT = 0.6
    node.TOP_K = 70  # Keypoints of each type per view.
    node.MAX_PAIRS = 1000  # Boxes per view.
    node.EMBEDDING_THRESH = 0.5  # Two corners pair up if their embeddings are this close.
    node.SCORE_THRESH_TEST = 0.001
    node.FLIP_TEST = True  # Also run on the horizontal flip.
    node.AUG_SCALES = (0.6, 1.0, 1.2, 1.5, 1.8)  # Of the test size, with TEST.AUG.ENABLED.
    return node


def _build_double_anchor_node() -> CfgNode:
    node = CfgNode()
    # Per level of RPN.IN_FEATURES. MODEL.ANCHOR_GENERATOR describes the body anchors.
    node.HEAD_ANCHOR_SIZES = [[16], [32], [64], [128], [256]]
    node.HEAD_ASPECT_RATIOS = [[0.5, 1.0, 2.0]]
    node.CROSSOVER = True  # In training, take a pair's body from the body-head branch,
    node.CROSSOVER_IOU = 0.5  # if one there overlaps it by more than this.
    node.CROSSOVER_KEEPS_ORIGINALS = False  # Train on the pairs as they were, too.
    node.CROSSOVER_TEST = False  # Cross over at test time, which runs the second branch.
    node.AGGREGATE = True  # Both classifiers read the features of both boxes.
    node.JOINT_NMS = True  # Suppress by either box. False uses only the body's box and score.
    node.BODY_SCORE_WEIGHT = 0.8  # The body's weight in the joint score.
    node.HEAD_NMS_THRESH = 0.5  # The bodies' is ROI_HEADS.NMS_THRESH_TEST.
    return node


def _add_box_head_keys(node: CfgNode) -> None:
    node.MULT_PROPOSAL_SCORE = False  # Score by sqrt(class probability x proposal score).
    # "softmax", "sigmoid", "equalization", "federated", "seesaw", or a name that you registered.
    # If empty, the next three flags select the loss.
    node.CLASS_LOSS = ""
    node.setdefault("USE_SIGMOID_CE", False)  # Detectron2 main has this flag and the next.
    node.setdefault("USE_FED_LOSS", False)
    node.USE_EQL_LOSS = False
    node.PRIOR_PROB = 0.01  # Each class's probability before training, under the sigmoid losses,
    node.EQL_PRIOR_PROB = 0.001  # except for equalization.
    node.EQL_FREQ_CAT = 200  # Equalization: classes in fewer training images are rare.
    node.FED_LOSS_NUM_CAT = 50  # Federated: the classes sampled per iteration,
    node.FED_LOSS_FREQ_WEIGHT = 0.5  # drawn in proportion to their image counts to this power.
    # Also sample an image's negative classes, and ignore its non-exhaustively annotated ones.
    node.FED_LOSS_IMAGE_LABELS = False
    node.SEESAW_P = 0.8  # Seesaw: the exponent of the mitigation factor,
    node.SEESAW_Q = 2.0  # and of the compensation factor.
    node.SEESAW_TEMPERATURE = 20.0  # The scale of its cosine classifier; 0 for a plain one.
    # Image counts per class. Without this file they are counted from the training set.
    node.CAT_FREQ_PATH = "datasets/lvis/lvis_v1_train_cat_info.json"


def _add_backbone_keys(node: CfgNode) -> None:
    node.TIMM = CfgNode()
    node.TIMM.NAME = "resnet50.a1_in1k"  # Any timm model with feature maps.
    node.TIMM.OUT_FEATURES = ["res3", "res4", "res5"]  # "res2" to "res5" are strides 4 to 32.
    node.TIMM.OUTPUT_STRIDE = 32  # With 16 or 8, the last stages are dilated and not strided.
    node.TIMM.PRETRAINED = True  # Download its ImageNet weights, unless MODEL.WEIGHTS is set.
    node.TIMM.FREEZE_BATCH_NORM = True  # Keep the pretrained running statistics.

    # The "vit" backbones. They also read MODEL.TIMM, whose NAME is then a vision transformer.
    node.VIT = CfgNode()
    node.VIT.OUT_BLOCKS = ()  # Indices of the blocks to concatenate; empty for 4, evenly spaced.
    node.VIT.TOKEN_STRIDE = 16  # Input pixels per token. The image is resized to match the patch.
    node.VIT.FREEZE_BLOCKS = 0  # If positive, freeze the embeddings and this many blocks.
    node.VIT.DROP_PATH_RATE = 0.0  # Stochastic depth of the last block; 0 at the first.
    node.VIT.OUT_CHANNELS = 256  # Of each output feature map.
    node.VIT.NUM_CONVS = 1  # Residual 3x3 convolutions on each output feature map.
    # If positive, one layer narrows the tokens to this width for all outputs,
    node.VIT.MIXER_CHANNELS = 0
    node.VIT.NUM_MIXER_CONVS = 1  # followed by this many residual 3x3 convolutions.
    node.VIT.BOTTOM_UP_PATH = False  # Add each output, average-pooled, to the next coarser one.
    # A timm CNN whose first stages add detail at strides 4 and 8; empty for none.
    node.VIT.DETAIL_NAME = "resnet18.tv_in1k"
    node.VIT.DETAIL_FEATURES = ()  # Its outputs; empty for "res2" and "res3" if in OUT_FEATURES.
    node.VIT.DETAIL_PRETRAINED = True  # False trains that CNN from scratch.

    node.HOURGLASS = CfgNode()
    node.HOURGLASS.DEPTH = 52  # 52 outputs "stack1", and 104 also "stack2".
    node.HOURGLASS.NORM = "BN"

    node.BIFPN = CfgNode()
    node.BIFPN.NUM_LEVELS = 5  # The "fcos" backbones take it from their names; others need 5.
    node.BIFPN.NUM_BIFPN = 6  # The number of stacked BiFPN layers.
    node.BIFPN.NORM = "GN"
    node.BIFPN.OUT_CHANNELS = 160
    node.BIFPN.SEPARABLE_CONV = False  # Depthwise, then 1x1. The "fcos" backbones ignore it.

    node.DLA = CfgNode()
    node.DLA.NUM_LAYERS = 34  # The only depth.
    node.DLA.NORM = "BN"
    node.DLA.PRETRAINED = True  # Fetch ImageNet weights when training starts without any others.
    node.DLA.USE_DLA_UP = True  # In build_dla_backbone, merge coarser levels into finer ones,
    node.DLA.MS_OUTPUT = False  # and keep "dla2" to "dla5" apart rather than joined in "dla2".
    node.DLA.OUT_FEATURES = ["dla2"]
    node.DLA.DLAUP_IN_FEATURES = ["dla3", "dla4", "dla5"]  # The levels of build_dlaup_backbone,
    node.DLA.DLAUP_NODE = "conv"  # and its layers: 1x1, or "dcn".


def _add_input_keys(node: CfgNode) -> None:
    # Training resize. "" is Detectron2's shortest-edge resize. The next two fit the image into a
    # TRAIN_SIZE square, scale it by a factor from SCALE_RANGE, and crop it: to that square for
    # "EfficientDetResizeCrop", and to the size that it had before scaling for "ScaleJitter".
    # "SquareCrop" cuts a square of TRAIN_SIZE times such a factor, and resizes that to TRAIN_SIZE.
    # "LargeScaleJitter" scales likewise, then crops and pads to exactly the TRAIN_SIZE square.
    node.CUSTOM_AUG = ""
    node.TRAIN_SIZE = 640
    node.SCALE_RANGE = (0.1, 2.0)
    # The next four require "LargeScaleJitter".
    node.ASPECT_RATIO_JITTER = 1.0  # Multiply or divide the aspect ratio by up to this factor.
    node.MOSAIC_PROB = 0.0  # Probability that a sample is a 2x2 mosaic of four images.
    node.MOSAIC_SCALE_RANGE = (0.5, 1.25)  # Replaces SCALE_RANGE for the images of a mosaic.
    node.COPY_PASTE_PROB = 0.0  # Probability of pasting another image's instances. Needs masks.
    node.VERTICAL_FLIP_PROB = 0.0  # Independent of RANDOM_FLIP.
    node.ROTATION_PROB = 0.0  # Probability of a rotation by 90, 180 or 270 degrees.
    node.HUE_JITTER = 0.0  # Shift the hue by up to this fraction of the color wheel.
    node.MIN_VISIBILITY = 0.0  # Drop a box if a crop leaves less than this fraction of it.
    node.COLOUR_JITTER = 0.0  # Vary brightness, contrast and saturation by up to this fraction.
    node.LIGHTING = 0.0  # The standard deviation of AlexNet's PCA color noise.
    node.CLIP_COLOURS = True  # Clip the results of these two to [0, 255].
    node.VISIBLE_BODIES = False  # Use CrowdHuman's visible boxes instead of its full boxes.
    # The values of 16-bit and float images that become 0 and 255. Training sets it from the data.
    node.INTENSITY_RANGE = ()
    node.TEST_INPUT_TYPE = "default"  # "square" fits the image into a TEST_SIZE square.
    node.TEST_SIZE = 640
    node.NOT_CLAMP_BOX = False  # Move the positive of a center outside the image onto its edge.
    # Auto-configuration sets the input size from object sizes, with a long side in this range.
    node.FIT_SIZE_RANGE = ()
    node.TILE_SIZE = 0  # Train on tiles with this side in image pixels; 0 for whole images.


def _add_solver_keys(node: CfgNode) -> None:
    node.OPTIMIZER = "SGD"  # Or "AdamW"; or "Muon", with AdamW for pretrained and output layers.
    node.BACKBONE_LR_FACTOR = 1.0  # The bottom-up network's learning rate, relative to BASE_LR.
    node.LAYER_LR_DECAY = 1.0  # Each ViT block's learning rate, relative to the next block's.
    node.NO_WEIGHT_DECAY = ()  # Parameter names without their module path, such as "pos_embed".
    node.EMA_DECAY = 0.0  # If positive, evaluate and save an EMA of the weights, with this decay.
    # If positive, the schedule follows the clock whenever that is ahead of MAX_ITER, so that the
    # run and its last evaluation end within this time.
    node.MAX_MINUTES = 0.0
    node.ACCUMULATION = 1  # Gradient accumulation: the number of micro-batches per rank.
    # When the GPU runs out of memory, halve the micro-batch. Auto-configuration turns this on.
    node.AUTO_ACCUMULATION = False
    # Use the Triton kernels, and where possible replay the forward and backward pass as a graph.
    node.CUDA_GRAPHS = False
    node.PATIENCE = 0  # Early stopping after this many evaluations without a higher box AP.
    node.ALTERNATING = False  # Train a two-stage model's stages in four phases, not jointly.
    node.ALTERNATING_SHARES = (0.2, 0.45, 0.15, 0.2)  # Each phase's fraction of the run.
    node.TRAIN_ITER = -1  # If not negative, stop at this iteration; the schedule follows MAX_ITER.
    node.RESET_ITER = False  # On resuming, load only the weights, and restart from iteration 0.
