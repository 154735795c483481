"""Launching distributed jobs: NCCL between GPUs, and Gloo between CPUs."""

import functools
import itertools
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from detectron2.utils import comm

from centernet2.config import Opts, parse_opts
from centernet2.errors import ConfigError, DistributedError, exit_on_error
from centernet2.inference import Detector
from centernet2.utils.logging import logger
from centernet2.utils.ranks import LauncherRank, count_srun_tasks, read_launcher_rank
from centernet2.utils.signals import get_stop_signals, handle_signals

_DEFAULT_MASTER_PORT = "29500"  # That of `torchrun`.
# After one rank has failed, rank 0 has this long to write its checkpoint.
_GRACE_SECONDS = 60

_group_indices = itertools.count()


@contextmanager
def join_torchrun_group(device: object = None) -> Iterator[None]:
    """Initialize the process group if a launcher started this process and there is none yet.

    The group ends with the context, so code between two jobs can run on rank 0 alone.

    Args:
        device: that of the job, which selects the backend; by default the GPU if there is one.

    Raises:
        ConfigError: the launcher's variables are incomplete.
        DistributedError: another rank has exited, or is unreachable.
    """
    if dist.is_initialized():
        yield
    elif (launcher_rank := read_launcher_rank()) is None:
        if count_srun_tasks() > 1 and "RANK" not in os.environ:
            logger.warning(
                f"MASTER_ADDR is not set, so the {count_srun_tasks()} tasks of srun are separate "
                "jobs. For one distributed job, set it to the host name of the first node."
            )
        yield
    else:
        if not os.environ.get("MASTER_ADDR"):
            raise ConfigError(
                f"WORLD_SIZE is {launcher_rank.world_size}, but MASTER_ADDR is not set. Set it to "
                "the host name of rank 0."
            )
        os.environ.setdefault("MASTER_PORT", _DEFAULT_MASTER_PORT)
        with _init_process_group(device, "env://", launcher_rank):
            yield


def launch(
    job: Callable[[], None],
    device: str,
    local_size: int,
    num_machines: int,
    machine_rank: int,
    url: str,
) -> None:
    """Run `job` in several processes on this machine, or in this process under a launcher.

    Args:
        job: a picklable function.
        device: selects the backend.
        local_size: the number of processes on each machine.
        num_machines, machine_rank, url: as for Detectron2's `launch`, where `url` is `dist_url`.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ or local_size * num_machines <= 1:
        with join_torchrun_group(device):
            job()
        return
    if num_machines == 1 and (launcher_rank := read_launcher_rank()):
        raise ConfigError(
            f"This process is already one of {launcher_rank.world_size} ranks. Omit --num-gpus, "
            "or add --num-machines, --machine-rank and --dist-url."
        )
    if _uses_cuda(device) and torch.cuda.device_count() < local_size:
        raise ConfigError(f"--num-gpus is {local_size}, but there are {torch.cuda.device_count()}.")
    if not 0 <= machine_rank < num_machines:
        raise ConfigError(f"--machine-rank is {machine_rank}, but --num-machines {num_machines}.")
    if url == "auto":
        if num_machines > 1:
            raise ConfigError("Several machines need --dist-url tcp://FIRST_MACHINE:PORT.")
        with socket.create_server(("127.0.0.1", 0)) as server:
            url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
    arguments = (job, device, local_size, num_machines, machine_rank, url)
    workers = torch.multiprocessing.spawn(_run_worker, arguments, nprocs=local_size, join=False)
    _wait_for_workers(workers)


def get_requested_device(model: object, device: str | None, opts: Opts) -> object:
    """Return the device that a job's arguments name, or None. `model` may be a `Detector`."""
    if isinstance(model, Detector):
        return model.cfg.MODEL.DEVICE
    return device or parse_opts(opts).get("MODEL.DEVICE")


def _uses_cuda(device: object) -> bool:
    return torch.cuda.is_available() and (device is None or str(device).startswith("cuda"))


def _wait_for_workers(workers: Any) -> None:
    """Join `workers`, also after a signal: a container ends as soon as its first process does."""
    received_signals = []

    def forward_signal(signum: int, frame: object) -> None:
        received_signals.append(signum)
        for process in workers.processes:
            process.terminate()

    with handle_signals(get_stop_signals(), forward_signal):
        try:
            while not workers.join(grace_period=_GRACE_SECONDS):
                pass
        except torch.multiprocessing.ProcessExitedException as error:
            if received_signals:
                sys.exit(128 + received_signals[0])
            for index, process in enumerate(workers.processes):
                if process.exitcode < 0:
                    cause = signal.Signals(-process.exitcode).name
                    raise DistributedError(f"Local rank {index} was killed by {cause}.") from None
            sys.exit(error.exit_code)  # The worker has printed its error.


def _run_worker(
    local_rank: int,
    job: Callable[[], None],
    device: str,
    local_size: int,
    num_machines: int,
    machine_rank: int,
    url: str,
) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // local_size, 1))
    rank = machine_rank * local_size + local_rank
    launcher_rank = LauncherRank(rank, num_machines * local_size, machine_rank)
    with exit_on_error(), _init_process_group(device, url, launcher_rank):
        job()


@functools.cache
def _connect_store(url: str, rank: int, world_size: int) -> dist.Store:
    """Cached, because rank 0 may host the store, and must not close it between two jobs."""
    try:
        return next(dist.rendezvous(url, rank, world_size))[0]
    except ValueError as error:
        raise ConfigError(f"Cannot connect to {url}: {error}") from error


@contextmanager
def _init_process_group(device: object, url: str, launcher_rank: LauncherRank) -> Iterator[None]:
    rank, world_size, machine_id = launcher_rank
    has_gpu = _uses_cuda(device)
    try:
        # The store keeps the addresses of earlier groups, also across restarts by `torchrun`.
        prefix = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_group_indices)}"
        store = dist.PrefixStore(f"centernet2/{prefix}", _connect_store(url, rank, world_size))
        backend = "nccl" if has_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)
        _create_local_group(machine_id, has_gpu)
        yield
        comm.synchronize()
    except RuntimeError as error:
        # Gloo raises a plain `RuntimeError` that names its source file.
        if not (isinstance(error, dist.DistError) or "gloo/transport" in str(error)):
            raise
        cause = str(error).splitlines()[0].split("] ", 1)[-1].split(". ")[0]
        raise DistributedError(
            f"Rank {rank} of {world_size} cannot communicate with the other ranks: {cause}"
        ) from error
    finally:
        comm._LOCAL_PROCESS_GROUP = None
        comm._get_global_gloo_group.cache_clear()
        if dist.is_initialized():
            dist.destroy_process_group()


def _create_local_group(machine_id: object, has_gpu: bool) -> None:
    """Group the ranks that see the same GPUs. Detectron2 takes its device index from this group."""
    if has_gpu and torch.cuda.device_count() == 1:
        machine_id = f"rank {comm.get_rank()}"  # As with `srun --gpus-per-task 1`.
    elif machine_id is None:
        machine_id = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")
    ranks_by_machine: dict[object, list[int]] = {}
    for rank, peer_machine_id in enumerate(comm.all_gather(machine_id)):
        ranks_by_machine.setdefault(peer_machine_id, []).append(rank)
    if has_gpu:
        torch.cuda.set_device(ranks_by_machine[machine_id].index(comm.get_rank()))
    comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups_by_enumeration([*ranks_by_machine.values()])
