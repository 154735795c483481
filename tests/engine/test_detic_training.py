"""Fine-tuning Detic, and training on image-level labels."""

import shutil
import sys

import pytest
import small_detic
import torch
from config_opts import TINY_BACKBONE
from detectron2.utils.events import EventStorage
from PIL import Image
from small_models import build_small_config, make_image, make_training_batch
from torch.nn import functional as F

import centernet2
from centernet2 import Detector, model_zoo
from centernet2.checkpoint import read_checkpoint
from centernet2.engine.splits import TrainingData
from centernet2.errors import ConfigError, DataError
from centernet2.modeling import build_detector
from centernet2.modeling.detic.image_label_loss import register_image_label_loss
from centernet2.modeling.two_stage.box_regression import apply_deltas


def write_labeled_images(root, seeds_by_class):
    for name, seeds in seeds_by_class.items():
        (root / name).mkdir(parents=True)
        for seed in seeds:
            Image.fromarray(make_image(seed=seed)).save(root / name / f"{seed}.png")
    return root


def transcribe_max_size_loss(model, inputs, num_proposals):
    """The formula, one image and one label at a time, with every RoI in the autograd graph."""
    images, heads = model.preprocess_image(inputs), model.roi_heads
    features = model.backbone(images.tensor)
    with torch.no_grad():
        proposals, _ = model.proposal_generator.eval()(images, features)
    losses = [0, 0, 0]
    for index, (item, rois) in enumerate(zip(inputs, proposals, strict=True)):
        levels = [features[name][index : index + 1] for name in heads.box_in_features]
        rois = rois[rois.objectness_logits.argsort(descending=True, stable=True)[:num_proposals]]
        for stage, predictor in enumerate(heads.box_predictor):
            rois.proposal_boxes.clip(rois.image_size)
            logits, deltas = heads._run_stage(levels, [rois], stage)
            selected_logits = logits[rois.proposal_boxes.area()[:-1].argmax()]
            for label in item["pos_category_ids"]:
                signs = 2.0 * (torch.arange(logits.shape[1]) == label) - 1
                loss = -F.logsigmoid(signs * selected_logits).sum()
                losses[stage] += 0.1 * loss / len(item["pos_category_ids"]) / len(inputs)
            boxes = apply_deltas(predictor.box2box_transform, deltas, rois.proposal_boxes.tensor)
            rois.proposal_boxes = type(rois.proposal_boxes)(boxes.detach())
    return losses


def test_image_label_loss_equals_its_formula_in_value_and_gradient():
    overrides = {
        "MODEL.ROI_HEADS.NAME": "DeticCascadeROIHeads",
        "MODEL.ROI_BOX_HEAD.USE_ZEROSHOT_CLS": True,
        "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": True,
        "MODEL.ROI_BOX_HEAD.WS_NUM_PROPS": 9,
    }
    cfg = build_small_config("CenterNet2", overrides=overrides)
    torch.manual_seed(0)
    model, batch = build_detector(cfg), make_training_batch()
    for predictor in model.roi_heads.box_predictor:
        predictor.bbox_pred[2].weight.data *= 2000  # So that each stage selects its own RoI.
    register_image_label_loss(model, cfg)
    inputs = [
        {"image": torch.tensor(make_image(seed=seed)).permute(2, 0, 1), "pos_category_ids": labels}
        for seed, labels in enumerate([[1], [0, 2], [2]])
    ]
    batch[0]["labeled_images"], batch[1]["labeled_images"] = inputs[:1], inputs[1:]
    with EventStorage():
        losses = model(batch)
    actual = [losses[f"image_loss_stage{stage}"] for stage in range(3)]
    expected = transcribe_max_size_loss(model, inputs, 9)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    parameters = [weight for weight in model.parameters() if weight.requires_grad]
    actual_gradients, expected_gradients = (
        torch.autograd.grad(sum(values), parameters, materialize_grads=True)
        for values in (actual, expected)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-3, atol=1e-4)
    assert sum(bool(gradient.abs().max() > 1e-3) for gradient in actual_gradients) > 20


def test_directories_add_classes_and_skip_validation_images(scenes, tmp_path):
    cfg = model_zoo.get_config("CenterNet2_demo")
    box_names = TrainingData.from_source(scenes, cfg.clone()).train.classes.names
    root = write_labeled_images(tmp_path, {box_names[1].upper(): [0, 1], "new": [1, 2]})
    shutil.copy(next(scenes.glob("valid/*.png")), root / "new")
    cfg.DATASETS.IMAGE_LABELS = [str(root)]
    data, new_label = TrainingData.from_source(scenes, cfg), len(box_names)
    assert data.train.classes.names == data.tests[0].classes.names == (*box_names, "new")
    labels = sorted(record["pos_category_ids"] for record in data.labeled_images)
    assert labels == [[1], [1, new_label], [new_label]]
    (root / "new/broken.png").write_bytes(b"")
    with pytest.raises(DataError, match=r"broken\.png"):
        TrainingData.from_source(scenes, cfg)
    cfg.DATASETS.IMAGE_LABELS = [str(root / "new")]
    with pytest.raises(DataError, match="one subdirectory of images per class"):
        TrainingData.from_source(scenes, cfg)


def test_model_without_cascade_rejects_image_labels(scenes, tmp_path):
    root = write_labeled_images(tmp_path / "labels", {"new": [0]})
    with pytest.raises(ConfigError, match="require a cascade"):
        centernet2.train(
            scenes, "RFCN_R18_small", image_labels=root, output=tmp_path / "run", opts=TINY_BACKBONE
        )


def test_fine_tuning_by_zoo_name_keeps_the_pretrained_layers(scenes, tmp_path, monkeypatch):
    monkeypatch.setenv("CENTERNET2_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CENTERNET2_MIRROR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "open_clip", None)
    before = read_checkpoint(small_detic.write_small_checkpoint(tmp_path)).weights
    root = write_labeled_images(tmp_path / "labels", {"dog": [0, 1]})
    opts = [*small_detic.OPTS, "SOLVER.MAX_ITER", 1, "SOLVER.IMS_PER_BATCH", 1]
    opts += ["SOLVER.BASE_LR", 1e-6, "DATALOADER.DATASET_RATIO", [1, 1]]
    run = centernet2.train(
        scenes, weights=small_detic.NAME, image_labels=root, output=tmp_path / "run", opts=opts
    )
    assert '"image_loss_stage2"' in (run.folder / "metrics.json").read_text()
    assert "never learned" not in (run.folder / "log.txt").read_text()
    detector = Detector.load(run)
    after = detector.model.state_dict()
    for name in after:
        if not name.endswith(("zs_weight", "freq_weight")):
            torch.testing.assert_close(after[name], before[name], rtol=0, atol=1e-4, msg=name)
    name = "roi_heads.box_predictor.1.cls_score.zs_weight"
    assert detector.class_names[-1] == "dog"
    assert torch.equal(after[name][:, -2], before[name][:, 377])
    torch.testing.assert_close(after[name][:, :-1].norm(dim=0), torch.ones(len(detector.classes)))
    assert str(tmp_path) not in read_checkpoint(run).config
