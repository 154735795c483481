"""Runs a program in subprocesses, which are forked from a server with preloaded imports."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import CompletedProcess

import torch

CLI_PROGRAM = "from centernet2.cli import main; main()"
# The equivalent of `python SCRIPT ARGS`, with the script's path as the first argument.
SCRIPT_PROGRAM = (
    "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)
_TIMEOUT_SECONDS = 600

# Importing these modules takes longer than most of the programs, so the fork server does it once.
# A fork of the test's own process could hang on the threads that PyTorch has started in it.
multiprocessing.set_forkserver_preload(["preloaded_modules"])


def run_processes(environments, *args, program=CLI_PROGRAM):
    """Run `python -c PROGRAM ARGS` concurrently, once for each dict of extra `environments`.

    Each process leads a new process group, so `os.killpg(0, ...)` does not reach the tests.

    Returns:
        A `CompletedProcess` for each, with its output as text.
    """
    context, args = multiprocessing.get_context("forkserver"), list(map(str, args))
    with ExitStack() as stack:
        started = []
        for environment in environments:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            variables = os.environ | {key: str(value) for key, value in environment.items()}
            process = context.Process(
                target=_execute_program, args=(program, args, variables, directory)
            )
            process.start()
            stack.callback(_kill_process_group, process.pid)
            started.append((process, directory))
        results = []
        for process, directory in started:
            process.join(_TIMEOUT_SECONDS)
            stdout, stderr = ((directory / name).read_text() for name in ("stdout", "stderr"))
            assert process.exitcode is not None, f"The process timed out:\n{stderr}"
            sys.stderr.write(stderr)
            results.append(CompletedProcess(args, process.exitcode, stdout, stderr))
    return results


def run_program(*args, program=CLI_PROGRAM, environment=()):
    """Run `program` in one process, and return its `CompletedProcess`."""
    return run_processes([dict(environment)], *args, program=program)[0]


def run_in_subprocess(*args, program=CLI_PROGRAM):
    """Run the equivalent of `python -c PROGRAM ARGS`, and return its exit code."""
    return run_program(*args, program=program).returncode


def run_on_two_ranks(*args, program=CLI_PROGRAM):
    """Run `program` as `torchrun --nproc-per-node 2` does, on the CPU. Raises if a rank fails."""
    results = run_processes(build_torchrun_environments(), *args, program=program)
    for result in results:
        assert result.returncode == 0, result.stderr
    return results


def build_torchrun_environments():
    """Return the variables that `torchrun` gives to two ranks on this machine."""
    common = build_rendezvous_environment() | {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    return [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(2)]


def build_rendezvous_environment():
    """Return the variables for a CPU job whose rank 0 listens on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "CUDA_VISIBLE_DEVICES": ""}


def _kill_process_group(pid):
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _execute_program(program, args, variables, output_directory):
    os.setsid()
    os.environ.clear()
    os.environ.update(variables)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with (output_directory / name).open("a") as file:
            os.dup2(file.fileno(), descriptor)
    torch.set_num_threads(1)
    sys.argv[1:] = args
    exec(program, {})
