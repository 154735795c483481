"""The `average` job: one checkpoint with the mean weights of several."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from centernet2.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from centernet2.config.loader import strip_local_paths
from centernet2.data.partition import merge_image_sets
from centernet2.errors import ConfigError, WeightsError, format_truncated_list
from centernet2.inference.loading import resolve_classes, resolve_config
from centernet2.utils.file_io import PathLike
from centernet2.utils.logging import logger
from centernet2.utils.output_directory import claim_file


def average(
    models: Sequence[PathLike], *, output: PathLike, config: PathLike | None = None
) -> Path:
    """Average the weights of checkpoints of one run, or of runs that fine-tuned the same model.

    Batch norm statistics are averaged too. Integer tensors, the config and the iteration are those
    of the last model. The result has no metrics or score thresholds.

    Args:
        models: two or more run directories, checkpoints or zoo names. They are read one at a time.
        output: a new checkpoint file.
        config: a path or a zoo name. Required only if the last checkpoint stores no config.

    Returns:
        The path of the file.

    Raises:
        WeightsError: the models differ in their tensors or classes.
    """
    path = Path(output).expanduser()
    if isinstance(models, str) or len(models) < 2:
        raise ConfigError("Averaging requires at least two models.")
    with claim_file(path):
        if path.exists():
            raise ConfigError(f"{path} exists. Choose another output.")
        last = replace(read_checkpoint(models[-1]), training_state=None)
        cfg = resolve_config(last, config, ())
        classes, image_sets = resolve_classes(last, cfg), [last.training_images]
        sums = {
            name: tensor.double().clone()
            for name, tensor in last.weights.items()
            if tensor.is_floating_point()
        }
        for source in models[:-1]:
            checkpoint = read_checkpoint(source)
            _validate_same_model(checkpoint, last)
            image_sets.append(checkpoint.training_images)
            for name, total in sums.items():
                total += checkpoint.weights[name]
        means = {name: (total / len(models)).to(last.weights[name]) for name, total in sums.items()}
        write_checkpoint(
            Checkpoint(
                path,
                last.weights | means,
                strip_local_paths(cfg).dump(),
                classes,
                last.iteration,
                training_images=merge_image_sets(filter(None, image_sets)),
            )
        )
    logger.info(f"Wrote the mean of {len(models)} models to {path}.")
    return path


def _validate_same_model(actual: Checkpoint, expected: Checkpoint) -> None:
    actual_shapes, expected_shapes = (
        {(name, tensor.shape) for name, tensor in item.weights.items()}
        for item in (actual, expected)
    )
    if names := sorted({name for name, _ in actual_shapes ^ expected_shapes}):
        raise WeightsError(
            f"{actual.path} and {expected.path} are different models: they differ in "
            f"{format_truncated_list(names, 3)}."
        )
    if actual.classes and expected.classes and actual.classes.names != expected.classes.names:
        raise WeightsError(f"{actual.path} and {expected.path} have different classes.")
