"""The rank that a launcher assigned to this process through environment variables."""

import os
from typing import NamedTuple

from centernet2.errors import ConfigError


class LauncherRank(NamedTuple):
    """`machine_id` is equal for the ranks of one machine, or None if the launcher omits it."""

    rank: int
    world_size: int
    machine_id: int | None = None


def count_srun_tasks() -> int:
    """Return the number of processes in this `srun` step, or 1 outside a non-interactive step."""
    # SLURM_NTASKS is also set in a batch script, which runs only once.
    is_step = "SLURM_STEP_NUM_TASKS" in os.environ and "SLURM_PTY_PORT" not in os.environ
    return _read_integer("SLURM_STEP_NUM_TASKS") if is_step else 1


def read_launcher_rank() -> LauncherRank | None:
    """Return the rank from `torchrun`, Kubeflow or `srun`, or None for a standalone process.

    The tasks of `srun` form one job only if `MASTER_ADDR` is set.

    Raises:
        ConfigError: a variable is invalid.
    """
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, world_size = _read_integer("RANK"), _read_integer("WORLD_SIZE")
    elif "MASTER_ADDR" in os.environ and count_srun_tasks() > 1:
        rank, world_size = _read_integer("SLURM_PROCID"), count_srun_tasks()
    else:
        return None
    if rank >= world_size:
        raise ConfigError(f"The rank is {rank}, but the world size is only {world_size}.")
    if world_size == 1:
        return None
    # Only `torchrun` sets LOCAL_WORLD_SIZE, and only it guarantees consecutive ranks per machine.
    is_consecutive = "LOCAL_RANK" in os.environ and "LOCAL_WORLD_SIZE" in os.environ
    machine_id = rank - _read_integer("LOCAL_RANK") if is_consecutive else None
    return LauncherRank(rank, world_size, machine_id)


def _read_integer(name: str) -> int:
    if not (text := os.environ.get(name, "")).isdecimal():
        raise ConfigError(f"The variable {name} must be a non-negative integer, not '{text}'.")
    return int(text)
