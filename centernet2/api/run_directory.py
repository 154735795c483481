"""Claiming the directory of a training run, on behalf of all its ranks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from detectron2.utils import comm

from centernet2.checkpoint import LAST_CHECKPOINT
from centernet2.errors import ConfigError
from centernet2.utils.distributed import enter_on_main_process
from centernet2.utils.output_directory import (
    OutputDirectory,
    claim_directory,
    claim_new_directory,
    find_numbered_directories,
    read_manifest,
)

# Checkpoints are not listed, because a directory that has one is only ever resumed.
_RUN_FILES = (
    "config.yaml",
    "inference",
    "last_checkpoint",
    "log.txt",
    "metrics.json",
    "report.html",
)


def has_run(directory: Path) -> bool:
    """Return whether training has started in `directory`, with or without a checkpoint."""
    return (directory / LAST_CHECKPOINT).is_file() or "train" in read_manifest(directory)


@contextmanager
def claim_run_directory(
    directory: Path, resume: bool, *, is_default: bool = False, require_run: bool = False
) -> Iterator[Path]:
    """Lock a run directory on rank 0, and yield its path on all ranks.

    Args:
        directory: the requested directory.
        resume: continue from its checkpoint, if it has one.
        is_default: `directory` is only a prefix. Use a new numbered directory, or with `resume`
            the one with the latest checkpoint.
        require_run: with `resume`, raise instead of starting in a directory without a run.

    Raises:
        ConfigError: it is in use, has an earlier run, or has other files with a run's file names.
    """

    @contextmanager
    def claim() -> Iterator[Path]:
        with _claim_by_name(directory, resume, is_default, require_run) as output:
            adopted = set()
            if resume and (output.path / LAST_CHECKPOINT).is_file():
                # Releases before 0.6 wrote no manifest, and `Trainer` alone updates none.
                adopted = set(_RUN_FILES) - ({"config.yaml"} & output.entry.files.keys())
            else:
                _raise_on_checkpoints(output.path, any(output.path.glob("model_*.pth")))
            output.reserve(_RUN_FILES, adopted)
            yield output.path

    with enter_on_main_process(claim) as path:
        # Other machines may have their own file systems.
        if not (resume and any(comm.all_gather((path / LAST_CHECKPOINT).is_file()))):
            _raise_on_checkpoints(path, any(comm.all_gather(any(path.glob("model_*.pth")))))
        yield path


def _claim_by_name(
    directory: Path, resume: bool, is_default: bool, require_run: bool
) -> AbstractContextManager[OutputDirectory]:
    if is_default and not resume:
        return claim_new_directory(directory, "train")
    if is_default:
        checkpoints = [path / LAST_CHECKPOINT for path in find_numbered_directories(directory)]
        if checkpoints := list(filter(Path.is_file, checkpoints)):
            directory = max(checkpoints, key=lambda path: path.stat().st_mtime).parent
    if resume and require_run and not has_run(directory):
        raise ConfigError(
            f"There is no run to resume in {directory}. Pass its directory as --output, or omit "
            "--resume to start a new run."
        )
    return claim_directory(directory, "train")


def _raise_on_checkpoints(directory: Path, has_checkpoints: bool) -> None:
    if has_checkpoints:
        hint = "Pass --resume, or choose" if (directory / LAST_CHECKPOINT).is_file() else "Choose"
        raise ConfigError(f"{directory} contains an earlier run. {hint} another output directory.")
