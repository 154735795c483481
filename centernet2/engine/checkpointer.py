"""Saving and resuming a `Trainer`, in this package's checkpoint format."""

import weakref
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils import comm

from centernet2.checkpoint import (
    LAST_CHECKPOINT,
    Checkpoint,
    get_bottom_up_name,
    load_for_inference,
    load_for_training,
    read_checkpoint,
    write_checkpoint,
)
from centernet2.config.loader import strip_local_paths
from centernet2.data.partition import encode_image_set
from centernet2.errors import ConfigError, WeightsError
from centernet2.utils.file_io import atomic_write
from centernet2.utils.logging import logger


class TrainerCheckpointer(DetectionCheckpointer):
    """A `DetectionCheckpointer` whose files contain the EMA weights, the config and the classes.

    Writes are atomic, and loading never executes code. Only `model_last.pth` can be resumed; it
    also stores the objects registered with `add_checkpointable`.

    Args:
        trainer: the `Trainer` that owns this checkpointer.

    Attributes:
        hook_filenames: the files that `save` has written, which validation does not overwrite.
        training_images: as in `Checkpoint`, including those of the weights that were loaded.
    """

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer.detection_model, trainer.cfg.OUTPUT_DIR)
        self._trainer: Any = weakref.proxy(trainer)
        self._last_path = Path(self.save_dir, LAST_CHECKPOINT)
        self.hook_filenames: set[str] = set()
        self.training_images = encode_image_set(trainer.data.train.records)

    def save(self, name: str, iteration: int | None = None) -> None:
        """Write `<name>.pth`. Detectron2's hooks pass `iteration`; the current one is stored."""
        filename = f"{name}.pth"
        self.hook_filenames.add(filename)
        self.write(filename, **self._trainer.validation.get_checkpoint_fields())
        self.tag_last_checkpoint(filename)

    def write(self, filename: str, **fields: Any) -> None:
        """On rank 0, write the weights and further `Checkpoint` `fields` to the run directory."""
        if self.save_to_disk:
            trainer = self._trainer
            # Resuming needs the paths. The other checkpoints are for sharing.
            cfg = trainer.cfg if "training_state" in fields else strip_local_paths(trainer.cfg)
            checkpoint = Checkpoint(
                Path(self.save_dir, filename),
                weights=trainer.ema.weights,
                config=cfg.dump(),
                classes=trainer.classes,
                iteration=trainer.schedule.completed_iters - 1,
                training_images=self.training_images,
                **fields,
            )
            write_checkpoint(checkpoint)

    def save_last(self) -> None:
        """Write the resumable checkpoint, unless training has diverged or has not started."""
        trainer = self._trainer
        if not (self.save_to_disk and trainer.divergence_check.is_healthy()):
            return
        if trainer.schedule.completed_iters:
            has_ema = trainer.cfg.SOLVER.EMA_DECAY
            state = {
                "unaveraged_weights": self.model.state_dict() if has_ema else None,
                "seed": trainer.seed,
                "step": trainer.step.state_dict(),
                "schedule": trainer.schedule.state_dict(),
                "validation": trainer.validation.state_dict(),
                "alternation": trainer.alternation.state_dict() if trainer.alternation else None,
                "checkpointables": {k: v.state_dict() for k, v in self.checkpointables.items()},
            }
            self.write(LAST_CHECKPOINT, training_state=state)
            self.tag_last_checkpoint(LAST_CHECKPOINT)

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        if self.save_to_disk:
            with atomic_write(Path(self.save_dir, "last_checkpoint")) as file:
                file.write(last_filename_basename.encode())

    def has_checkpoint(self) -> bool:
        return self._last_path.is_file()

    def resume_or_load(self, path: str, *, resume: bool = True) -> dict[str, Any]:
        """Resume from `model_last.pth` if `resume` is set and it exists, or else `load(path)`."""
        if resume and self.has_checkpoint():
            self._resume(read_checkpoint(self._last_path))
        else:
            self.load(path)
        completed_iters = self._trainer.schedule.completed_iters
        if len(set(comm.all_gather(completed_iters))) > 1:
            raise WeightsError(f"To resume, every machine needs {self._last_path}.")
        return {"iteration": completed_iters - 1}

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        """Initialize the model and its EMA from the pretrained weights at `path`, if any."""
        bottom_up: Any = self.model.get_submodule(get_bottom_up_name(self.model))
        # Two official DLA configs inherit ResNet's weights, of which none match.
        is_default = not path or "://ImageNetPretrained/" in str(path)
        inherited_images = None
        checkpoint = None
        if is_default and hasattr(bottom_up, "fetch_weights"):
            bottom_up.fetch_weights()
        elif path:
            checkpoint = read_checkpoint(path)
            load_for_training(self.model, checkpoint, self._trainer.classes)
            inherited_images = checkpoint.training_images
        self._inherit_training_images(inherited_images)
        if hasattr(self.model, "initialize_classes"):
            self.model.initialize_classes(self._trainer.cfg, self._trainer.classes, checkpoint)
        self._trainer.ema.reset()
        return {}

    def _inherit_training_images(self, image_set: str | None) -> None:
        data = self._trainer.data
        self.training_images = encode_image_set(
            [*data.train.records, *data.labeled_images], image_set or ""
        )
        data.exclude_training_images(self.training_images)

    def _resume(self, checkpoint: Checkpoint) -> None:
        trainer, state = self._trainer, checkpoint.training_state
        if checkpoint.classes is None or state is None:
            raise WeightsError(f"{checkpoint.path} has no training state, and cannot be resumed.")
        if checkpoint.classes.names != trainer.classes.names:
            raise WeightsError(
                f"{checkpoint.path} has other classes than this dataset. Fine-tune it in a new run."
            )
        load_for_inference(self.model, checkpoint)
        self._inherit_training_images(checkpoint.training_images)
        trainer.ema.reset()
        if trainer.cfg.SOLVER.RESET_ITER:
            return
        if state["unaveraged_weights"] is not None:
            self.model.load_state_dict(state["unaveraged_weights"])
        if (trainer.alternation is None) != (state.get("alternation") is None):
            raise ConfigError("SOLVER.ALTERNATING cannot change within a run.")
        if trainer.alternation is not None:
            trainer.alternation.load_state_dict(state["alternation"])
        trainer.seed = state.get("seed", trainer.seed)
        trainer.step.load_state_dict(state["step"])
        trainer.schedule.load_state_dict(state["schedule"])
        trainer.validation.load_state_dict(state["validation"])
        for key in self.checkpointables.keys() & state.get("checkpointables", {}).keys():
            self.checkpointables[key].load_state_dict(state["checkpointables"][key])
        trainer.iter = trainer.schedule.completed_iters - 1
        trainer.start_iter = trainer.schedule.completed_iters
        logger.info(f"Resuming after {trainer.start_iter} iterations.")
