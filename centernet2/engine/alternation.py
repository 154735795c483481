"""Four-step alternating training (Ren et al., 2015), as four phases of one run.

1. A copy of the backbone and of the proposal generator is trained as a proposal network.
2. The detector's backbone, still at its initial weights, and RoI heads train on those proposals.
3. The layers that both stages share are frozen, and the proposal generator is trained on them.
4. The rest of the backbone and the RoI heads train on the new proposals.

Proposals are computed online rather than stored, so they follow each image's augmentation.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.evaluation import inference_context
from detectron2.modeling import ProposalNetwork
from detectron2.structures import ImageList, Instances
from torch import Tensor, nn

from centernet2.errors import ConfigError, TrainingError
from centernet2.modeling.ignore_regions import register_ignore_region_hooks
from centernet2.modeling.parameter_usage import find_used_parameters
from centernet2.modeling.spec import has_head_boxes
from centernet2.modeling.two_stage.meta_arch import TwoStageDetector
from centernet2.utils.logging import logger

_PHASE_DESCRIPTIONS = (
    "a separate first stage",
    "the detector, on its proposals",
    "the first stage, on the detector's frozen layers",
    "the RoI heads, on the new proposals",
)


class AlternatingTrainingHook(HookBase):
    """Gives each phase its fraction of the run, a new optimizer and a complete LR schedule.

    Args:
        cfg: supplies `SOLVER.ALTERNATING_SHARES`.
        detection_model: a two-stage detector.

    Attributes:
        phase: 1 to 4, or 0 before the first.
    """

    def __init__(self, cfg: CfgNode, detection_model: Any) -> None:
        weights = cfg.SOLVER.ALTERNATING_SHARES
        if not hasattr(detection_model, "roi_heads"):
            raise ConfigError("SOLVER.ALTERNATING needs a two-stage model.")
        if has_head_boxes(cfg):
            raise ConfigError("SOLVER.ALTERNATING does not apply to a model with head boxes.")
        if len(weights) != 4 or min(weights) * cfg.SOLVER.MAX_ITER < sum(weights):
            raise ConfigError(
                "SOLVER.ALTERNATING_SHARES must give each of four phases at least one iteration."
            )
        self._phase_starts = [0.0, *(end / sum(weights) for end in itertools.accumulate(weights))]
        self._detection_model = detection_model
        self._trainable = {
            weight for weight in detection_model.parameters() if weight.requires_grad
        }
        self._shared = _find_shared_parameters(detection_model)
        self._proposal_network: Any = None
        self._frozen_norms: list[nn.Module] = []
        self.phase = 0

    @property
    def is_last_phase(self) -> bool:
        """Only in this phase are the detector's two stages trained to work together."""
        return self.phase == len(_PHASE_DESCRIPTIONS)

    def get_phase_progress(self, progress: float) -> float:
        start, end = self._phase_starts[self.phase - 1 : self.phase + 1]
        return min(max((progress - start) / (end - start), 0), 1 - 1e-9)

    def before_step(self) -> None:
        trainer = self.trainer
        if not self.is_last_phase and trainer.schedule.progress >= self._phase_starts[self.phase]:
            # Continue from the EMA, so that it equals the weights that are about to be frozen.
            self._detection_model.load_state_dict(trainer.ema.weights)
            if self.phase == 0:
                self._proposal_network = _build_proposal_network(
                    self._detection_model, copy.deepcopy
                )
            elif self.phase == 2:
                generator_state = self._proposal_network.proposal_generator.state_dict()
                self._detection_model.proposal_generator.load_state_dict(generator_state)
                self._proposal_network = None
            trainer.ema.reset(trainer.schedule.completed_iters)
            self._start_phase(self.phase + 1)
        # Resuming with a longer duration moves the phase's start; its schedule then starts here.
        index = self.phase - 1
        self._phase_starts[index] = min(self._phase_starts[index], trainer.schedule.progress)
        for module in self._frozen_norms:
            module.eval()

    def validate_complete(self) -> None:
        if not self.is_last_phase:
            raise TrainingError(
                f"Training ended in alternating phase {self.phase} of 4; the model is usable only "
                "after phase 4. Increase --minutes or SOLVER.TRAIN_ITER."
            )

    def after_train(self) -> None:
        for weight in self._trainable:
            weight.requires_grad_(True)

    def _start_phase(self, phase: int) -> None:
        self.phase, detection_model = phase, self._detection_model
        logger.info(f"Alternating phase {phase} of 4: training {_PHASE_DESCRIPTIONS[phase - 1]}.")
        first_stage = set(detection_model.proposal_generator.parameters())
        trained = first_stage if phase in (1, 3) else self._trainable - first_stage
        trained = trained | self._shared if phase <= 2 else trained - self._shared
        trained &= self._trainable
        for name, weight in detection_model.named_parameters():
            weight.requires_grad_(weight in trained)
            if phase == 1 and not name.startswith("roi_heads."):
                self._proposal_network.get_parameter(name).requires_grad_(weight in trained)
        # Batch norm's running statistics must be frozen with its weights.
        self._frozen_norms = [
            module
            for module in detection_model.backbone.modules()
            if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm)
            and module.weight not in trained
        ]
        if phase in (1, 3):
            model = (
                self._proposal_network
                if phase == 1
                else _build_proposal_network(detection_model, lambda module: module)
            )
        else:
            model = TwoStageDetector(
                backbone=detection_model.backbone,
                proposal_generator=_FrozenProposalGenerator(
                    self._proposal_network if phase == 2 else detection_model, phase == 4
                ),
                roi_heads=detection_model.roi_heads,
                pixel_mean=detection_model.pixel_mean.flatten().tolist(),
                pixel_std=detection_model.pixel_std.flatten().tolist(),
            ).to(detection_model.device)
        register_ignore_region_hooks(model)
        self.trainer.set_optimized_model(model)

    def state_dict(self) -> dict[str, Any]:
        proposal_network = self._proposal_network
        return {
            "step": self.phase,
            "starts": self._phase_starts,
            "began": self.trainer.ema.start_iter,
            "proposer": None if proposal_network is None else proposal_network.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["proposer"] is not None:
            self._proposal_network = _build_proposal_network(self._detection_model, copy.deepcopy)
            self._proposal_network.load_state_dict(state["proposer"])
        self._phase_starts[: state["step"]] = state["starts"][: state["step"]]
        self.trainer.ema.start_iter = state["began"]
        self._start_phase(state["step"])


class _FrozenProposalGenerator(nn.Module):
    """Runs another model's proposal generator without registering it as a submodule."""

    def __init__(self, source: Any, shares_features: bool) -> None:
        super().__init__()
        self._source_modules = (
            None if shares_features else source.backbone.eval(),
            source.proposal_generator,
        )

    @torch.no_grad()
    def forward(
        self, images: ImageList, features: dict[str, Tensor], gt_instances: list[Instances]
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        backbone, first_stage = self._source_modules
        with inference_context(first_stage):
            proposals, _ = first_stage(
                images, features if backbone is None else backbone(images.tensor)
            )
        # Detectron2 appends the ground truth to training proposals, which has no other field.
        fields = ("proposal_boxes", "objectness_logits")
        return [
            Instances(rois.image_size, **{key: rois.get(key) for key in fields})
            for rois in proposals
        ], {}


def _build_proposal_network(
    detection_model: Any, transform: Callable[[nn.Module], nn.Module]
) -> nn.Module:
    """Combine `transform` of the backbone and of the proposal generator of `detection_model`."""
    return ProposalNetwork(
        backbone=transform(detection_model.backbone),
        proposal_generator=transform(detection_model.proposal_generator),
        pixel_mean=detection_model.pixel_mean.flatten().tolist(),
        pixel_std=detection_model.pixel_std.flatten().tolist(),
    ).to(detection_model.device)


def _find_shared_parameters(detection_model: Any) -> set[Tensor]:
    """Return the backbone's trainable parameters that the proposal generator depends on."""
    with inference_context(detection_model), torch.enable_grad():
        features = detection_model.backbone(
            torch.zeros(1, 3, 256, 256, device=detection_model.device)
        )
    return find_used_parameters(
        features[name] for name in detection_model.proposal_generator.in_features
    )
