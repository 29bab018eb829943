"""PyTorch programs under `lightship run --address`, with a loop that never looks at `outcome`."""

import os
import signal
import sys

from harness import BINARY

TRAINER = """
import os, sys, time
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from lightship.torch import Checkpoints, Replica

# Under torchrun the ranks share a pipe, so each line must be one write.
sys.stdout.reconfigure(write_through=False)
dist.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
replica = Replica(model, optimizer, checkpoints=Checkpoints(sys.argv[1], every=10**6))
for count, step in enumerate(replica.steps(10**6)):
    if count == 0:
        print(f"rank {dist.get_rank()} of {dist.get_world_size()} begins at {step} .", flush=True)
    if count == 3:
        print("training as", os.getpid(), flush=True)
    optimizer.zero_grad()
    for _ in replica.batches():
        model(torch.randn(2, 4)).sum().backward()
    time.sleep(0.05)
    if replica.commit():
        optimizer.step()
"""


def start_agent(job, tmp_path, flags, wrapper=(), **env):
    (script := tmp_path / "train.py").write_text(TRAINER)
    command = [sys.executable, *wrapper, script, tmp_path / "checkpoints"]
    return job.run(
        [BINARY, "run", "--address", job.options["address"], *flags, "--", *command],
        env=env,
        run_id="run",
        restart_grace=0.1,
    )


def test_a_sharded_replica_on_two_nodes_saves_when_one_is_drained_and_resumes(job, tmp_path):
    def node(index):
        return start_agent(job, tmp_path, ["--nodes-per-replica=2"], JOB_COMPLETION_INDEX=index)

    first, second = node("0"), node("1")
    second.wait_for_text("training as")
    second.signal(signal.SIGTERM)
    second.wait(os.EX_TEMPFAIL)
    warning = second.wait_for_text("never looked at `outcome`")
    step = int(warning.split("drained at step ")[1].split(",")[0])
    assert step >= 3
    node("1").wait_for_text(f"[0/1] rank 1 of 2 begins at {step} .")
    first.wait_for_text(f"[0/0] rank 0 of 2 begins at {step} .")


def test_a_drain_is_known_through_torchrun(job, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    agent = start_agent(job, tmp_path, [], [*torchrun, *rendezvous])
    os.kill(int(agent.wait_for_text("training as").split()[-1]), signal.SIGTERM)
    agent.wait(os.EX_TEMPFAIL)
    assert "rank 1 of 2 begins at 0 ." in agent.output


def test_a_failed_last_save_is_not_hidden_by_the_restart_that_finds_the_job_finished(job, tmp_path):
    (script := tmp_path / "train.py").write_text(
        """
import os, sys, time
import lightship

with lightship.Manager(min_replicas=2) as manager:
    while manager.start_step(3):
        manager.should_commit()
    if manager.replica == "0" and manager.outcome == "finished":
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
        raise OSError("the disk is full")
"""
    )
    command = [BINARY, "run", "--address", job.options["address"], "--", sys.executable, script]
    failing, other = (
        job.run([*command, tmp_path / "go"], env={"JOB_COMPLETION_INDEX": index}, run_id="run")
        for index in "01"
    )
    other.wait(0)
    (tmp_path / "go").touch()
    failing.wait(3)
    assert "0 exited with status 1 after the last step" in failing.output
