"""Each meta-architecture's export, against its source model and TensorRT's rules."""

import numpy as np
import onnx
import pytest
from small_models import MODELS, build_small_detector, compute_matched_fraction, make_image
from tensorrt_rules import find_violations

import centernet2
from centernet2 import Detector
from centernet2.errors import ConfigError
from centernet2.inference.backends.runtimes import OpenVinoRuntime

BUILTIN_HEADS = {
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_BOX_HEAD.MULT_PROPOSAL_SCORE": False,
    "MODEL.ROI_BOX_HEAD.CLASS_LOSS": "softmax",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": False,
    "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": False,
}
OVERRIDES = {
    # `test_command.py` covers the cascade, also with masks.
    "CenterNet2": BUILTIN_HEADS | {"MODEL.MASK_ON": True},
    "KeypointTriplets": {"MODEL.TRIPLETS.TOP_K": 300},
    # The number of proposals in Base-RFCN.yaml, which exceeds TensorRT's limit for TopK.
    "RFCN": {"MODEL.RPN.PRE_NMS_TOPK_TEST": 6000, "MODEL.MASK_ON": True},
}


@pytest.mark.parametrize("name", MODELS)
def test_export_matches_source_and_meets_tensorrt_rules(name, tmp_path):
    source = build_small_detector(
        name, overrides={"INPUT.MIN_SIZE_TEST": 0} | OVERRIDES.get(name, {})
    )
    path = centernet2.export(source, output=tmp_path / "model.onnx")
    graph = onnx.load(path)
    onnx.checker.check_model(graph)
    assert [opset.domain for opset in graph.opset_import] == [""] and not graph.functions
    assert find_violations(graph) == []
    OpenVinoRuntime.save(graph, graph.metadata_props[0].value, tmp_path / "model.xml")

    blank, one_pixel_wide = np.zeros((90, 130, 3), np.uint8), make_image()[:33, :1]
    for exported in map(Detector.load, (path, tmp_path / "model.xml")):
        for image in (make_image(96, 120), make_image(131, 77), make_image(70, 201)):
            scores = source.detect(image).scores
            for threshold in (None, float(scores[len(scores) // 2 :][:2].mean())):
                expected = source.detect(image, threshold)
                actual = exported.detect(image, threshold)
                assert len(actual) == len(expected)
                assert (
                    compute_matched_fraction(expected, actual, box_atol=0.02, score_atol=1e-4)
                    >= 0.95
                )
        for image in (blank, one_pixel_wide):
            expected, actual = source.detect(image).scores, exported.detect(image).scores
            # All corner scores are tied here, and each runtime breaks the ties differently.
            compared = slice(5 if name == "KeypointTriplets" else None)
            assert actual[compared].tolist() == pytest.approx(expected[compared].tolist(), abs=1e-3)
        assert len(exported(make_image(), threshold=1.0)) == 0


def test_export_rejects_keypoint_head(tmp_path):
    overrides = BUILTIN_HEADS | {"MODEL.KEYPOINT_ON": True}
    with pytest.raises(ConfigError, match="KEYPOINT_ON"):
        centernet2.export(
            build_small_detector("CenterNet2", overrides=overrides), output=tmp_path / "a/b"
        )
    assert not list(tmp_path.iterdir())
