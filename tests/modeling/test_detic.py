"""Detic's vocabularies, text encoder and backbones."""

import pickle
import sys

import numpy as np
import pytest
import small_detic
import torch
from detectron2.modeling import build_backbone
from small_models import build_small_detector, make_image
from torch.nn import functional as F

from centernet2 import Detector, model_zoo
from centernet2.errors import ConfigError, InstallError
from centernet2.modeling.detic import text_encoder

IMAGE = make_image()


@pytest.fixture(scope="module")
def loaded_detector(tmp_path_factory):
    path = small_detic.write_small_checkpoint(tmp_path_factory.mktemp("detic"))
    return Detector.load(path, opts=small_detic.OPTS)


@pytest.fixture
def detector(loaded_detector, monkeypatch):
    """A detector that has no text encoder."""
    monkeypatch.setitem(sys.modules, "open_clip", None)
    return loaded_detector.__copy__()


def get_embeddings(detector, stage=0):
    return detector.model.roi_heads.box_predictor[stage].cls_score.zs_weight[:, :-1].T


def test_subset_keeps_each_class_scores_and_can_be_undone(detector, loaded_detector):
    everything = detector.detect(IMAGE, 0.0, max_detections=-1, masks=False)
    detector.set_vocabulary(["Teddy bear", "car"])
    assert (detector.class_names, detector.category_ids) == (["Teddy bear", "car"], [1071, 207])
    subset = detector.detect(IMAGE, 0.0, max_detections=-1)
    for label, category_id in enumerate(detector.category_ids):
        expected = everything.scores[everything.pred_classes == category_id - 1]
        assert len(expected)
        torch.testing.assert_close(subset.scores[subset.pred_classes == label], expected)
    assert len(get_embeddings(loaded_detector)) == 1203
    detector = pickle.loads(pickle.dumps(detector))
    detector.set_vocabulary("all")
    torch.testing.assert_close(detector(IMAGE).scores, loaded_detector(IMAGE).scores)


def test_builtin_vocabularies_need_no_encoder(detector):
    own_embeddings = get_embeddings(detector, 2)
    detector.set_vocabulary("coco")
    assert (detector.class_names[62], detector.category_ids[-1]) == ("tv", 90)
    assert len(get_embeddings(detector).unique(dim=0)) == 80
    assert torch.equal(get_embeddings(detector, 2)[0], own_embeddings[792])
    detector.set_vocabulary("lvis")
    assert torch.equal(get_embeddings(detector, 2), own_embeddings)
    with pytest.raises(InstallError, match=r"no embedding of quokka.*\[clip\]"):
        detector.set_vocabulary("dog,quokka")
    assert len(detector.classes) == 1203


def test_embedding_file_is_normalized_and_named_by_its_text_file(detector, tmp_path):
    embeddings = np.random.default_rng(0).normal(size=(2, small_detic.EMBEDDING_DIM))
    np.save(tmp_path / "parts.npy", embeddings.astype(np.float16))
    detector.set_vocabulary(tmp_path / "parts.npy")
    assert detector.class_names == ["0", "1"]
    (tmp_path / "parts.txt").write_bytes("\ufeffnut, hex\r\nbolt\r\n\r\n".encode())
    detector.set_vocabulary(tmp_path / "parts.npy")
    assert detector.class_names == ["nut, hex", "bolt"]
    expected = F.normalize(torch.tensor(embeddings).float())
    torch.testing.assert_close(get_embeddings(detector, 1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" , "], "no class names"),
        (["dog,dog"], "repeats dog"),
        (["absent.npy"], "Cannot read embeddings from absent.npy"),
        (["absent.txt"], "Cannot read class names from absent.txt"),
        ([["dog"], torch.ones(1, 3)], r"shape \[1, 16\]"),
        ([["dog"], torch.zeros(1, 16)], "nonzero"),
    ],
)
def test_invalid_vocabulary_is_rejected(detector, arguments, message):
    with pytest.raises(ConfigError, match=message):
        detector.set_vocabulary(*arguments)


def test_model_with_linear_classifier_has_no_vocabulary():
    with pytest.raises(ConfigError, match="classes are fixed"):
        build_small_detector("CenterNet2").set_vocabulary("dog")


def test_free_text_is_embedded_at_its_end_token(loaded_detector, monkeypatch):
    open_clip = pytest.importorskip("open_clip")
    encoder = open_clip.CLIP(
        small_detic.EMBEDDING_DIM,
        {"layers": 1, "width": 64, "patch_size": 32, "image_size": 32},
        {"layers": 1, "width": 16, "heads": 2},
        quick_gelu=True,
    ).eval()
    states, calls = [], []
    encoder.token_embedding.register_forward_pre_hook(lambda _, args: calls.append(args[0]))
    encoder.ln_final.register_forward_hook(lambda *call: states.append(call[2]))
    monkeypatch.setattr(text_encoder, "_load_encoder", lambda: encoder)
    detector = loaded_detector.__copy__()
    detector.set_vocabulary("photo of a cat,dog")
    # CLIP's ids of the start token, "a photo of a cat" and the end token.
    assert calls[0].tolist() == [[49406, 320, 1125, 539, 320, 2368, 49407] + [0] * 70]
    expected = F.normalize(states[0][:, 6] @ encoder.text_projection)[0]
    torch.testing.assert_close(get_embeddings(detector)[0], expected)
    assert torch.equal(get_embeddings(detector)[1], get_embeddings(loaded_detector)[377])


def test_one_class_per_proposal_keeps_the_best(detector, monkeypatch):
    best_score = detector(IMAGE).scores[0]
    monkeypatch.setattr(detector.model.roi_heads.box_predictor[-1], "one_class_per_proposal", True)
    instances = detector(IMAGE)
    assert instances.scores[0] == best_score
    assert len(instances.pred_boxes.tensor.unique(dim=0)) == len(instances) > 1


@pytest.mark.parametrize("option", ["tta", "tile"])
def test_augmented_and_tiled_inference_use_the_vocabulary(detector, option, monkeypatch):
    detector.set_vocabulary("dog,cat")
    detector.cfg.defrost()
    detector.cfg.TEST.AUG.update(ENABLED=option == "tta", MIN_SIZES=(64,))
    detector.cfg.TEST.TILE.update(ENABLED=option == "tile", SIZE=96)
    instances = detector(IMAGE)
    assert set(instances.pred_classes.tolist()) <= {0, 1}
    assert instances.pred_masks.shape == (len(instances), *IMAGE.shape[:2]) and len(instances)


def test_fused_resnet_blocks_equal_timms(detector):
    backbone, images = detector.model.backbone.bottom_up, torch.randn(2, 3, 64, 96)
    with torch.no_grad():
        torch.testing.assert_close([*backbone(images).values()], backbone.base(images))


def test_swin_batch_equals_single_images_and_has_gradients():
    opts = ["MODEL.SWIN.SIZE", "T", "MODEL.SWIN.OUT_FEATURES", [0, 1]]
    opts += ["MODEL.BACKBONE.NAME", "build_swintransformer_backbone"]
    backbone = build_backbone(model_zoo.get_config(small_detic.NAME, opts)).eval()
    images = torch.randn(2, 3, 32, 96)
    features = backbone(images)
    torch.testing.assert_close(features["swin1"][1:], backbone(images[1:])["swin1"])
    sum(level.square().sum() for level in features.values()).backward()
    assert all(weight.grad is not None for weight in backbone.parameters())
