"""`Trainer` as a `DefaultTrainer`, and this package's configs under `DefaultTrainer` itself."""

import logging

import numpy as np
import pytest
import torch
from config_opts import TINY_BACKBONE
from detectron2.config import get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer
from detectron2.engine.hooks import BestCheckpointer, EvalHook, PeriodicCheckpointer
from detectron2.evaluation import DatasetEvaluator

import centernet2
from centernet2 import Detector, model_zoo
from centernet2.checkpoint import read_checkpoint
from centernet2.engine import Trainer
from centernet2.engine.splits import TrainingData
from centernet2.errors import ConfigError
from centernet2.evaluation import DetectionEvaluator

TINY = [
    *TINY_BACKBONE,
    *("SEED", 0, "MODEL.MASK_ON", False, "MODEL.ROI_HEADS.NUM_CLASSES", 6),
    *("MODEL.ROI_BOX_HEAD.FC_DIM", 16, "INPUT.TRAIN_SIZE", 96, "INPUT.MIN_SIZE_TEST", 96),
    *("SOLVER.MAX_ITER", 3, "SOLVER.WARMUP_ITERS", 0, "SOLVER.IMS_PER_BATCH", 2),
]


def build_trainer(trainer_class, dataset, output_directory, *opts, resume=False):
    cfg = model_zoo.get_config("CenterNet2_demo", [*TINY, "OUTPUT_DIR", output_directory, *opts])
    trainer = trainer_class(cfg, TrainingData.from_source(dataset, cfg))
    trainer.resume_or_load(resume)
    return trainer


class ImageCounter(DatasetEvaluator):
    def reset(self):
        self.count = 0

    def process(self, inputs, outputs):
        self.count += len(outputs)

    def evaluate(self):
        return {"images": np.float32(self.count), "undefined": float("nan")}


def test_validation_uses_an_overridden_evaluator_and_test_loader(scenes, tmp_path):
    class CountingTrainer(Trainer):
        @classmethod
        def build_evaluator(cls, cfg, dataset_name):
            return ImageCounter()

    class TwoImageTrainer(CountingTrainer):
        @classmethod
        def build_test_loader(cls, cfg, dataset_name):
            return list(super().build_test_loader(cfg, dataset_name))[:2]

    for trainer_class, count in ((CountingTrainer, 5), (TwoImageTrainer, 2)):
        trainer = build_trainer(trainer_class, scenes, tmp_path, "SOLVER.MAX_ITER", 1)
        expected = {"valid": {"images": count, "undefined": None}}
        assert trainer.train() == read_checkpoint(tmp_path).scores == expected
        assert trainer.storage.latest()["images"][0] == count
    with pytest.raises(ConfigError, match="PATIENCE requires"):
        build_trainer(CountingTrainer, scenes, tmp_path, "SOLVER.PATIENCE", 1).train()


def test_default_evaluator_and_loader_give_the_metrics_of_the_batched_path(
    trained, scenes, tmp_path
):
    directory = scenes / "train"
    register_coco_instances("contract", {}, directory / "_annotations.coco.json", directory)
    detector = Detector.load(trained, opts=["OUTPUT_DIR", tmp_path, "INPUT.MIN_SIZE_TEST", 112])
    cfg, model = detector.cfg.clone(), detector.model
    cfg.defrost()
    cfg.DATASETS.TEST = ("contract",)
    evaluator = Trainer.build_evaluator(cfg, "contract")
    expected, actual = Trainer.test(cfg, model), Trainer.test(cfg, model, evaluator)
    assert isinstance(evaluator, DetectionEvaluator) and expected["bbox"]["AP"] > 20
    assert actual["bbox"] == pytest.approx(expected["bbox"], abs=0.1, nan_ok=True)
    assert actual["segm"]["AP"] == pytest.approx(expected["segm"]["AP"], abs=1)


def test_best_checkpointer_selects_by_a_metric_from_an_overridden_test(scenes, tmp_path):
    values = iter([1, 3, 2])

    class ScriptedTrainer(Trainer):
        @classmethod
        def test(cls, cfg, model):
            return {"custom": {"value": (value := next(values))}, "bbox": {"AP": -value}}

    trainer = build_trainer(ScriptedTrainer, scenes, tmp_path, "TEST.EVAL_PERIOD", 1)
    trainer.register_hooks([BestCheckpointer(1, trainer.checkpointer, "custom/value")])
    trainer.train()
    best = read_checkpoint(tmp_path / "model_best.pth")
    assert (best.iteration, best.scores["valid"]["custom"]["value"]) == (1, 3)
    assert Detector.load(tmp_path).class_names[0] == "disc"


@pytest.mark.parametrize(("patience", "last_iter"), [(0, 2), (1, 1)], ids=["full", "stopped early"])
def test_eval_hook_runs_after_the_last_iteration(patience, last_iter, scenes, tmp_path):
    opts = ["SOLVER.BASE_LR", 0, "SOLVER.PATIENCE", patience, "TEST.EVAL_PERIOD", patience]
    opts += ["SOLVER.MAX_ITER", 3 + 6 * patience, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 1]
    trainer = build_trainer(Trainer, scenes, tmp_path, *opts)
    trainer.register_hooks(
        [
            EvalHook(0, lambda: {"hook": trainer.test(trainer.cfg, trainer.model)}),
            BestCheckpointer(0, trainer.checkpointer, "hook/bbox/AP", file_prefix="hook_best"),
        ]
    )
    trainer.train()
    checkpoint = read_checkpoint(tmp_path / "hook_best.pth")
    assert checkpoint.iteration == last_iter
    torch.testing.assert_close(checkpoint.weights, trainer.ema.weights, rtol=0, atol=0)


def test_periodic_checkpointer_and_checkpointables_keep_a_run_resumable(scenes, tmp_path):
    trainer = build_trainer(Trainer, scenes, tmp_path, "SOLVER.CHECKPOINT_PERIOD", 1)
    expected, actual = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    trainer.checkpointer.add_checkpointable("extra", expected)
    trainer.register_hooks([PeriodicCheckpointer(trainer.checkpointer, 1, max_to_keep=1)])
    trainer.train()
    names = sorted(path.stem for path in tmp_path.glob("*.pth"))
    assert names == ["model_0000002", "model_best", "model_final", "model_last"]
    resumed = build_trainer(Trainer, scenes, tmp_path)
    resumed.checkpointer.add_checkpointable("extra", actual)
    resumed.resume_or_load()
    assert resumed.start_iter == 3 and torch.equal(actual.weight, expected.weight)


class ModelRequested(Exception):
    """`DefaultTrainer` has accepted the config."""


class ProbeTrainer(DefaultTrainer):
    @classmethod
    def build_model(cls, cfg):
        raise ModelRequested


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CenterNet2_R18_small", "full_model.*CUSTOM_AUG ScaleJitter.*OPTIMIZER AdamW.*EMA_DECAY"),
        (
            "CenterNet2_DLA-BiFPN-P5_640_16x",
            "implement INPUT.CUSTOM_AUG EfficientDetResizeCrop. Use",
        ),
        ("O365_CenterNet2_R50_1x", "implement DATALOADER.SAMPLER_TRAIN ClassAwareSampler. Use"),
    ],
)
def test_default_trainer_rejects_keys_that_it_would_ignore(name, message):
    with pytest.raises(ConfigError, match=rf"{message}.*centernet2\.engine\.Trainer"):
        ProbeTrainer(model_zoo.get_config(name))


def test_default_trainer_accepts_plain_configs_and_overridden_builders():
    class CustomLoaderTrainer(ProbeTrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return []

    for trainer_class, cfg in (
        (ProbeTrainer, get_cfg()),
        (ProbeTrainer, model_zoo.get_config("CenterNet2_R50_1x", ["SOLVER.OPTIMIZER", "sgd"])),
        (CustomLoaderTrainer, model_zoo.get_config("CenterNet2_DLA-BiFPN-P5_640_16x")),
    ):
        with pytest.raises(ModelRequested):
            trainer_class(cfg)


def test_train_prints_progress_and_leaves_logging_unconfigured(
    scenes, tmp_path, capsys, monkeypatch
):
    logger = logging.getLogger("centernet2")
    for name, value in {"handlers": [], "level": logging.NOTSET, "propagate": False}.items():
        monkeypatch.setattr(logger, name, value)
    logger.setLevel(logging.NOTSET)  # Clears the cache of enabled levels.
    centernet2.train(scenes, "CenterNet2_demo", output=tmp_path, opts=[*TINY, "SOLVER.MAX_ITER", 1])
    assert (logger.handlers, logger.level) == ([], logging.NOTSET)
    for text in (capsys.readouterr().err, (tmp_path / "log.txt").read_text()):
        assert "Training on 12 images" in text and "Iteration 1 on valid" in text
