"""Each mode of inference on a GPU, against the CPU and the official code."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from official import (
    OFFICIAL_MODEL_NAMES,
    REFERENCE_DIRECTORY,
    assert_matches,
    load_reference,
    make_seeded_weights,
)
from small_models import MODELS, build_small_detector, compute_matched_fraction, make_image

from centernet2 import Detector

AMP, COMPILE, GRAPHS = {"TEST.AMP": True}, {"TEST.COMPILE": True}, {"TEST.CUDA_GRAPHS": None}
MODES = {"default": {}, "graphs": GRAPHS, "amp": AMP, "amp-graphs": AMP | GRAPHS}
# The first warms up, and the next two are captured. The last has the second one's padded shape.
IMAGES = [
    make_image(),
    make_image(seed=1),
    make_image(130, 90, seed=2),
    make_image(96, 112, seed=3),
]


def count_graphs(detector):
    return len(detector._backend._graphs)


def assert_matches_cpu(name, overrides, images=IMAGES, common_overrides=()):
    common_overrides = dict(common_overrides)
    on_cpu, on_gpu = (
        build_small_detector(name, "cpu", common_overrides),
        build_small_detector(name, "cuda", common_overrides | overrides),
    )
    box_atol, score_atol, fraction = (
        (1, 0.01, 0.7) if "TEST.AMP" in overrides else (0.02, 2e-4, 0.95)
    )
    for image in images:
        assert (
            compute_matched_fraction(
                on_cpu.detect(image), on_gpu.detect(image), box_atol, score_atol
            )
            >= fraction
        )
    return on_cpu, on_gpu


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MODELS)
def test_detections_match_cpu(name, mode):
    _, on_gpu = assert_matches_cpu(name, MODES[mode])
    assert (count_graphs(on_gpu) > 0) == ("graphs" in mode)


@pytest.mark.skipif(not os.environ.get("CENTERNET2_TEST_COMPILE"), reason="compiling takes minutes")
@pytest.mark.parametrize("name", MODELS)
def test_compiled_detections_match_cpu(name):
    torch.compiler.reset()
    assert_matches_cpu(name, COMPILE | GRAPHS)


@pytest.mark.parametrize("name", MODELS)
def test_augmented_detections_match_cpu(name):
    assert_matches_cpu(name, GRAPHS, IMAGES[:1], {"TEST.AUG.ENABLED": True})


@pytest.mark.parametrize("name", MODELS)
def test_thresholds_limits_and_weights_can_change_between_calls(name):
    image = IMAGES[0]
    on_cpu, on_gpu = assert_matches_cpu(name, GRAPHS, [image] * 2)
    scores = on_cpu.detect(image).scores
    for threshold, max_detections in (
        (scores[4:6].mean(), None),
        (scores[8:10].mean(), None),
        (1, None),
        *[(None, 3)] * 2,
        (None, -1),
    ):
        assert len(on_gpu.detect(image, threshold, max_detections)) == len(
            on_cpu.detect(image, threshold, max_detections)
        )
    for detector in (on_cpu, on_gpu):
        next(detector.model.backbone.parameters()).data.mul_(1.5)
        [weight for weight in detector.model.backbone.parameters() if weight.dim() == 4][
            4
        ].data.neg_()
    expected = on_cpu.detect(image)
    assert not torch.equal(expected.scores, scores)
    assert compute_matched_fraction(expected, on_gpu.detect(image), 0.02, 2e-4) >= 0.95


def test_graphs_follow_changed_attributes_parameters_and_hooks():
    image = IMAGES[0]
    on_cpu, on_gpu = assert_matches_cpu("CenterNet2", GRAPHS, [image] * 2)

    def limit_detections(model):
        model.roi_heads.box_predictor[-1].test_topk_per_image = 9

    def limit_proposals(model):
        model.proposal_generator.test_decoder.post_nms_topk = 4

    def replace_parameter(model):
        layer = model.proposal_generator.centernet_head.bbox_pred
        layer.bias = torch.nn.Parameter(layer.bias / 2)

    for change in (limit_detections, limit_proposals, replace_parameter):
        before = on_cpu.detect(image)
        change(on_cpu.model), change(on_gpu.model)
        expected = on_cpu.detect(image)
        assert compute_matched_fraction(before, expected, 0.02, 2e-4) < 1
        for _ in range(3):
            actual = on_gpu.detect(image)
            assert len(actual) == len(expected)
            assert compute_matched_fraction(expected, actual, 0.02, 2e-4) == 1
    calls = []
    on_gpu.model.backbone.register_forward_hook(lambda *_: calls.append(None))
    for _ in range(3):
        on_gpu.detect(image)
    assert len(calls) == 3


@pytest.mark.parametrize("name", MODELS)
def test_batched_graphs_match_single_images(name):
    detector, images = build_small_detector(name, "cuda", GRAPHS), IMAGES * 5
    for image, actual in zip(images, detector.detect_all(images, batch_size=2), strict=True):
        assert compute_matched_fraction(detector.detect(image), actual, 0.02, 2e-4) >= 0.95


def test_detectors_are_thread_safe():
    detectors = [build_small_detector(name, "cuda", GRAPHS) for name in ("CenterNet2", "RFCN")]
    jobs = [(detector, image) for image in IMAGES * 4 for detector in detectors]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda job: job[0].detect(job[1]), jobs))
    for (detector, image), actual in zip(jobs, results, strict=True):
        assert compute_matched_fraction(detector.detect(image), actual, 0.02, 2e-4) == 1


def test_uncapturable_model_runs_eagerly():
    on_cpu = build_small_detector("CenterNet2")
    on_gpu = build_small_detector("CenterNet2", "cuda", {"TEST.CUDA_GRAPHS": True})

    def synchronize(module, inputs):
        inputs[0].sum().item()

    on_gpu.model.backbone.register_forward_pre_hook(synchronize)
    for image in IMAGES:
        assert (
            compute_matched_fraction(on_cpu.detect(image), on_gpu.detect(image), 0.02, 2e-4) >= 0.95
        )
    assert count_graphs(on_gpu) == 0
    assert torch.rand(9, device="cuda").std() > 0


@pytest.mark.parametrize("name", OFFICIAL_MODEL_NAMES)
def test_official_models_match_reference_detections(name, tmp_path):
    torch.save({"model": make_seeded_weights(name)}, path := tmp_path / "official.pth")
    opts = ["INPUT.MIN_SIZE_TEST", 0, "INPUT.FORMAT", "BGR", "TEST.CUDA_GRAPHS"]
    eager, graphed = (Detector.load(path, name, [*opts, mode], "cuda") for mode in (False, True))
    path.unlink()
    expected = load_reference(name)["expected"]["detections"]
    for detector, graph_count in ((eager, 0), (graphed, 0), (graphed, 1)):
        actual = detector(REFERENCE_DIRECTORY / "scene.png")
        assert count_graphs(detector) == graph_count
        assert_matches(expected, actual.pred_boxes.tensor, actual.scores, actual.pred_classes)
