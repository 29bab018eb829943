"""Replicas of several ranks. Each node's own name stands for 127.0.1.1 throughout."""

import sys

from job import TORCH
from machines import NETWORKS


def places(commits):
    """The nodes of each replica, in the order of its ranks."""
    ranks = sorted(commits, key=lambda commit: commit.rank)
    replicas = {commit.replica for commit in commits}
    return sorted([rank.node for rank in ranks if rank.replica == name] for name in replicas)


def test_torchrun_saves_checkpoints_and_resumes(cluster, submit):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    job = submit("--nodes=2", command=[*torchrun, TORCH[1]])
    assert places(job.wait_for_training(4)) == [["n1", "n1"], ["n2", "n2"]]
    cluster.run("scancel", "--signal=TERM", job.id)
    job.wait_for_training(4, run=1)
    assert job.finish() == ("COMPLETED", 1)
    job.check_steps(ranks_per_replica=2)


def test_pytorch_replicas_span_nodes_through_a_requeue_and_a_death(cluster, submit):
    job = submit("--nodes=4", command=TORCH, NODES_PER_REPLICA=2)
    assert places(job.wait_for_training(4)) == [["n1", "n2"], ["n3", "n4"]]
    cluster.run("scontrol", "requeue", job.id)
    job.wait_for_training(4, run=1)
    cluster.kill("n4")
    assert places(job.wait_for_training(2, run=1)) == [["n1", "n2"]]
    assert job.finish() == ("COMPLETED", 1)
    job.check_steps(ranks_per_replica=2)


def test_ranks_talk_over_the_chosen_interface(cluster, submit):
    job = submit("--nodes=4", NODES_PER_REPLICA=2, RANKS_PER_REPLICA=4, LIGHTSHIP_ADVERTISE="ib0")
    assert places(job.wait_for_training(8)) == [["n1", "n1", "n2", "n2"], ["n3", "n3", "n4", "n4"]]
    # n2 has no lighthouse, so its trainers are alone in listening.
    sockets = cluster.machines["n2"].run("ss", "-Hltnp").splitlines()
    data_ports = [line.split()[3] for line in sockets if "python" in line]
    assert len(data_ports) == 2
    assert all(port.startswith(NETWORKS["ib0"]) for port in data_ports)
    assert job.finish() == ("COMPLETED", 0)
    job.check_steps(ranks_per_replica=4)
