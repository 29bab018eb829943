"""A node loses its power. Slurm notices only after its SlurmdTimeout."""

import re

from job import TORCH
from waiting import wait_for


def make_leader(cluster, job, node):
    """Ends each other lighthouse that leads. Its node starts it again, as a standby."""

    def leads(node):
        return re.findall(r"leading|standing by|stopping", job.output(node))[-1:] == ["leading"]

    def depose():
        for said in job.directory.glob(".lightship-*/lighthouse.*"):
            other = said.suffix[1:]
            if other != node and leads(other):
                machine = cluster.machines[other]
                listener = machine.run("ss", "-Hltnp", "src", said.read_text().split()[2])
                for pid in re.findall(r"pid=(\d+)", listener):
                    machine.shell('kill "$1" || true', pid)
                wait_for(lambda other=other: not leads(other), "the leader to stop")
        return leads(node)

    wait_for(depose, f"{node} to lead")


def test_the_job_trains_on_without_another_node(cluster, submit):
    job = submit("--nodes=4")
    job.wait_for_training(4)
    make_leader(cluster, job, "n3")
    cluster.kill("n3")
    job.wait_for_training(3)
    wait_for(lambda: job.field("NumNodes") == "3", "Slurm to notice")
    job.wait_for_training(3)
    assert job.finish() == ("COMPLETED", 0)
    job.check_steps()


def test_the_job_trains_on_without_its_first_node(cluster, submit):
    job = submit("--nodes=4")
    job.wait_for_training(4)
    make_leader(cluster, job, "n1")
    cluster.kill("n1")
    job.wait_for_training(3)
    wait_for(lambda: job.field("NumNodes") == "3", "Slurm to notice")
    job.wait_for_training(3)
    # Only the batch script could have told Slurm of a success.
    assert job.finish() == ("CANCELLED", 0)
    assert "n2=finished n3=finished n4=finished" in job.output("*")
    job.check_steps()


def test_a_time_limit_requeues_a_job_that_has_lost_its_first_node(cluster, submit):
    job = submit("--nodes=3", "--time=4")
    job.wait_for_training(3)
    cluster.kill("n1")
    job.wait_for_training(2)
    assert {commit.node for commit in job.wait_for_training(3, run=1)} == {"n2", "n3", "n4"}
    assert job.finish() == ("COMPLETED", 1)
    job.check_steps()


def test_a_job_that_is_left_with_too_few_replicas_is_requeued(cluster, submit):
    job = submit("--nodes=2", command=TORCH, LIGHTSHIP_MIN_REPLICAS=2)
    # The survivor must save although that was the other's task.
    (primary,) = [commit.node for commit in job.wait_for_training(2) if commit.is_primary]
    cluster.kill(primary)
    job.wait_for_training(2, run=1)
    assert job.finish() == ("COMPLETED", 1)
    job.check_steps()
