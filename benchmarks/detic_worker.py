"""Times one implementation for `compare_detic.py`, per input line of [class count, image]."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import cv2

Predictor = tuple[Callable[[Any], Any], Callable[[int], None]]
"""A function from an image to `Instances`, and one that keeps only the first K classes."""


def build_official_predictor(config: str, weights: str, *checkouts: str) -> Predictor:
    sys.path[:0] = checkouts
    # Only captions need OpenAI's package.
    sys.modules["clip"] = sys.modules["clip.simple_tokenizer"] = mock.Mock()
    from centernet.config import add_centernet_config
    from detectron2.config import get_cfg
    from detectron2.engine import DefaultPredictor
    from detic.config import add_detic_config
    from detic.modeling.backbone import timm as detic_timm
    from detic.modeling.utils import reset_cls_test

    # Detic's two factories use an interface that timm removed. The networks are unchanged.
    create_model = detic_timm.create_model
    detic_timm.create_model = lambda name, **kwargs: create_model(
        name.removesuffix("_21k"), **kwargs
    )
    detic_timm.create_timm_resnet = lambda name, out_indices, **_: detic_timm.CustomResNet(
        out_indices=out_indices, num_classes=11221, **detic_timm.model_params[name]
    )
    cfg = get_cfg()
    add_centernet_config(cfg)
    add_detic_config(cfg)
    cfg.merge_from_file(config)
    cfg.MODEL.update(WEIGHTS=weights, DEVICE="cpu")
    cfg.MODEL.TIMM.PRETRAINED = False
    cfg.MODEL.ROI_BOX_HEAD.ZEROSHOT_WEIGHT_PATH = "rand"
    cfg.MODEL.ROI_BOX_HEAD.CAT_FREQ_PATH = f"{checkouts[0]}/{cfg.MODEL.ROI_BOX_HEAD.CAT_FREQ_PATH}"
    predictor = DefaultPredictor(cfg)
    classifiers = [stage.cls_score for stage in predictor.model.roi_heads.box_predictor]
    embeddings = classifiers[0].zs_weight.detach()

    def keep_classes(count: int) -> None:
        reset_cls_test(predictor.model, embeddings[:, :count], count)

    return lambda image: predictor(image)["instances"], keep_classes


def build_our_predictor(config: str, weights: str, *checkouts: str) -> Predictor:
    from centernet2 import Detector

    detector = Detector.load(weights, config, device="cpu")
    return detector, lambda count: detector.set_vocabulary("lvis" if count == 1203 else "all")


def main() -> None:
    implementation, *arguments = sys.argv[1:]
    build = build_official_predictor if implementation == "official" else build_our_predictor
    with contextlib.redirect_stdout(sys.stderr):
        predict, keep_classes = build(*arguments)
    current_count = None
    for class_count, path in map(json.loads, sys.stdin):
        if class_count != current_count:
            keep_classes(current_count := class_count)
        image = cv2.imread(path)
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        instances = predict(image)
        instances.pred_masks.numpy()  # This package pastes masks on first access.
        result = {
            "wall": time.perf_counter() - wall_start,
            "cpu": time.process_time() - cpu_start,
            "score_sum": instances.scores.sum().item(),
            "distinct_boxes": len(instances.pred_boxes.tensor.unique(dim=0)),
        }
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
