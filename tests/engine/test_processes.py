"""Data loader workers, signals, launchers' variables and the failure of another rank."""

import json
import signal
import sys

import pytest
import torch.distributed as dist
from config_opts import TINY_RUN
from processes import (
    SCRIPT_PROGRAM,
    build_rendezvous_environment,
    build_torchrun_environments,
    run_processes,
    run_program,
)

from centernet2.checkpoint import read_checkpoint
from centernet2.engine.hooks import StopOnSignalHook
from centernet2.engine.launch import join_torchrun_group, launch
from centernet2.errors import ConfigError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks the workers")

# A machine with few cores would not start a worker by itself.
FORCE_WORKERS = "import os, signal, sys; os.sched_getaffinity = lambda pid: range(8)\n"
ONE_WORKER = [*TINY_RUN, "DATALOADER.NUM_WORKERS", 1]


def build_train_command(scenes, output_directory, *opts):
    return ["train", scenes, "--config", "CenterNet2_demo", "--output", output_directory, *opts]


def get_error_lines(result):
    assert "Traceback" not in result.stderr
    return [line for line in result.stderr.splitlines() if line.startswith("error: ")]


TRAINING_SCRIPT = """
import centernet2
from centernet2.engine import Trainer

def main():
    run = centernet2.train(sys.argv[1], "CenterNet2_demo", output="run", opts=sys.argv[2:])
    cfg = centernet2.Detector.load(run, opts=["DATALOADER.NUM_WORKERS", 1]).cfg
    loader = Trainer.build_test_loader(cfg, sys.argv[1])
    print(loader.num_workers, len(list(loader)))

print("imported", flush=True)
"""


@pytest.mark.parametrize("call", ["main()", "if __name__ == '__main__': main()"])
def test_workers_do_not_import_the_script_again(call, scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script_path := tmp_path / "script.py").write_text(FORCE_WORKERS + TRAINING_SCRIPT + call)
    opts = [*ONE_WORKER, "SOLVER.MAX_ITER", 1]
    result = run_program(script_path, scenes, *opts, program=SCRIPT_PROGRAM)
    assert (result.returncode, result.stdout) == (0, "imported\n1 5\n")


SIGNAL_IN_EACH_RUN = """
import multiprocessing, time
from centernet2.cli import main
from centernet2.engine import Trainer

def run_step_and_signal(trainer, run_step=Trainer.run_step):
    run_step(trainer)
    if signum == signal.SIGKILL:
        multiprocessing.active_children()[0].kill()
        time.sleep(60)
    os.kill(os.getpid(), signum)  # As `timeout` does.
    os.killpg(0, signum)
    time.sleep(0.2)

Trainer.run_step = run_step_and_signal
for index, signum in enumerate([signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL]):
    try:
        main(sys.argv[1:] + ["--resume"] * (index > 0))
    except SystemExit as error:
        print(error.code)
"""


def test_signals_to_the_process_group_and_a_killed_worker_save_the_run(scenes, tmp_path):
    command = build_train_command(scenes, tmp_path, *ONE_WORKER, "SOLVER.MAX_ITER", 50)
    result = run_program(*command, program=FORCE_WORKERS + SIGNAL_IN_EACH_RUN)
    assert result.stdout.split() == ["1"] * 4
    *interruptions, worker_error = get_error_lines(result)
    assert [line.split(".")[0] for line in interruptions] == [
        f"error: Interrupted after {count} iterations" for count in (1, 2, 3)
    ]
    assert "killed by signal" in worker_error and "DATALOADER.NUM_WORKERS" in worker_error
    assert read_checkpoint(tmp_path / "model_last.pth").iteration == 2


def test_second_ctrl_c_is_not_deferred(monkeypatch):
    hook = StopOnSignalHook()
    monkeypatch.setattr(hook, "DUPLICATE_SECONDS", -1)
    hook._handle_signal(signal.SIGINT, None)
    hook._handle_signal(signal.SIGTERM, None)
    with pytest.raises(KeyboardInterrupt):
        hook._handle_signal(signal.SIGINT, None)


EVALUATE_REPEATEDLY = """
import json, os, sys, time
import centernet2

for _ in range(3):
    print(json.dumps(centernet2.evaluate(*sys.argv[1:], device="cpu")["bbox"]))
    time.sleep(0.3 * int(os.environ["RANK"]))  # Rank 0 then finds the addresses of the last group.
"""


def test_repeated_jobs_under_torchrun(trained, scenes):
    # `torchrun` hosts the store itself, so the store outlives each process group.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    agent = {"MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    environments = [environment | agent for environment in build_torchrun_environments()]
    for result in run_processes(environments, trained.folder, scenes, program=EVALUATE_REPEATEDLY):
        metrics = list(map(json.loads, result.stdout.splitlines()))
        assert metrics == [pytest.approx(trained.scores["bbox"])] * 3


PRINT_RANKS = """
import os, socket
from detectron2.utils import comm
from centernet2.cli.arguments import print_on_main_process
from centernet2.engine.launch import join_torchrun_group

socket.gethostname = lambda: os.environ["TEST_HOST"]
for _ in range(2):
    with join_torchrun_group("cpu"):
        ranks = comm.all_gather((comm.get_rank(), comm.get_local_rank(), comm.get_local_size()))
print_on_main_process(str(ranks))
"""


@pytest.mark.parametrize(
    ("rank_key", "size_key"),
    [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")],
    ids=["Kubeflow", "SLURM"],
)
def test_local_ranks_follow_from_host_names(rank_key, size_key):
    common = build_rendezvous_environment() | {size_key: 3}
    environments = [common | {rank_key: rank, "TEST_HOST": host} for rank, host in enumerate("aba")]
    outputs = [result.stdout for result in run_processes(environments, program=PRINT_RANKS)]
    assert outputs == ["[(0, 0, 2), (1, 0, 1), (2, 1, 2)]\n", "", ""]


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_NTASKS=4 SLURM_PROCID=0 MASTER_ADDR=127.0.0.1 WORLD_SIZE=4",
        "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 MASTER_ADDR=127.0.0.1 SLURM_PTY_PORT=1",
        "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=2",
        "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=2 MASTER_ADDR=127.0.0.1 RANK=0 WORLD_SIZE=1",
    ],
    ids=["sbatch", "srun --pty", "separate tasks", "srun torchrun --standalone"],
)
def test_standalone_process_under_slurm_joins_no_group(variables, monkeypatch):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    with join_torchrun_group("cpu"):
        assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("variables", "num_gpus", "message"),
    [
        ("RANK=0 WORLD_SIZE=2", 1, "MASTER_ADDR is not set"),
        ("RANK=2 WORLD_SIZE=2", 1, "rank is 2"),
        ("RANK=first WORLD_SIZE=2", 1, "RANK must be"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=none", 1, "'none'"),
        ("RANK=0 WORLD_SIZE=2", 4, "Omit --num-gpus"),
    ],
)
def test_invalid_launcher_variables_raise_config_error(variables, num_gpus, message, monkeypatch):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))
    with pytest.raises(ConfigError, match=message):
        launch(pytest.fail, "cpu", num_gpus, 1, 0, "auto")


SIGNAL_FROM_RANK_1 = """
import functools, os, signal, time, torch
from detectron2.utils import comm
from centernet2.engine import Trainer

def signal_and_run_step(trainer, run_step=Trainer.run_step):
    if (comm.get_rank(), trainer.iter) == (1, 1):
        {action}
        time.sleep(0.2)
    run_step(trainer)

Trainer.run_step = signal_and_run_step
torch.multiprocessing.spawn = functools.partial(
    torch.multiprocessing.start_processes, start_method="fork"
)
from centernet2.{module} import main
main()
"""
KILL_RANK = "signal.raise_signal(signal.SIGKILL)"
PEER_ERROR = "error: Rank 0 of 2 cannot communicate with the other ranks: "


def test_rank_0_saves_the_run_and_prints_one_line_if_its_peer_dies(scenes, tmp_path):
    command = build_train_command(scenes, tmp_path, *TINY_RUN, "SOLVER.MAX_ITER", 50)
    program = SIGNAL_FROM_RANK_1.format(action=KILL_RANK, module="cli")
    survivor, _ = run_processes(build_torchrun_environments(), *command, program=program)
    (line,) = get_error_lines(survivor)
    assert survivor.returncode == 1 and line.startswith(PEER_ERROR)
    assert read_checkpoint(tmp_path / "model_last.pth").iteration == 0


@pytest.mark.parametrize(
    ("action", "exit_code", "message", "iteration"),
    [
        ("os.killpg(0, signal.SIGINT)", 130, "Interrupted after", 1),
        ("os.kill(os.getppid(), signal.SIGTERM)", 143, "Interrupted after", 1),
        (KILL_RANK, 1, "Local rank 1 was killed by SIGKILL", 0),
    ],
    ids=["Ctrl-C", "SIGTERM to the launcher", "killed rank"],
)
def test_train_net_exits_after_its_ranks_have_saved(
    action, exit_code, message, iteration, scenes, tmp_path
):
    command = ["--config-file", "CenterNet2_demo", "--data", scenes, "--num-gpus", 2]
    opts = [*TINY_RUN, "SOLVER.MAX_ITER", 50, "OUTPUT_DIR", tmp_path]
    program = SIGNAL_FROM_RANK_1.format(action=action, module="api.train_net")
    result = run_program(*command, *opts, program=program)
    assert result.returncode == exit_code and message in get_error_lines(result)[-1]
    assert read_checkpoint(tmp_path / "model_last.pth").iteration >= iteration
