"""The ways in which Slurm, a user or the trainers end a job or its turn on the nodes."""

import pytest

from job import PLAIN
from waiting import wait_for

either_tracking = pytest.mark.parametrize("cluster", ["cgroup", "linuxproc"], indirect=True)
# Longer than all of Slurm's signals take to arrive, and well within its KillWait.
SLOW_SAVE = [*PLAIN, "5"]


@either_tracking
def test_scancel_saves_and_a_new_job_resumes(cluster, submit):
    job = submit("--nodes=4", command=SLOW_SAVE)
    job.wait_for_training(4)
    cluster.run("scancel", job.id)
    assert job.wait_for_end() == ("CANCELLED", 0)
    assert job.records("save")[-1].step == job.step()
    assert not list(job.directory.glob(".lightship-*"))

    job = submit("--nodes=1")
    job.wait_for_training(1)
    assert job.finish() == ("COMPLETED", 0)
    job.check_steps()


@either_tracking
def test_a_time_limit_requeues(cluster, submit):
    job = submit("--nodes=4", "--time=3", command=SLOW_SAVE)
    job.wait_for_training(4)
    wait_for(lambda: job.field("Restarts") == "1", "the requeue")
    cluster.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    job.wait_for_training(4, run=1)
    assert job.finish() == ("COMPLETED", 1)
    assert "since the trainers have drained" in job.output("*")
    job.check_steps()


def test_a_time_limit_requeues_with_no_warning_from_slurm(cluster, submit):
    job = submit("--nodes=2", "--time=1", "--signal=CONT@1", command=SLOW_SAVE)
    wait_for(lambda: job.field("Restarts") == "1", "the requeue")
    cluster.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    job.wait_for_training(2, run=1)
    assert job.finish() == ("COMPLETED", 1)
    job.check_steps()


@either_tracking
@pytest.mark.parametrize("partition", ["plain", "graceful"])
def test_a_preemption_requeues(cluster, submit, partition):
    job = submit("--nodes=4", f"--partition={partition}", command=SLOW_SAVE)
    job.wait_for_training(4)
    urgent = ["--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true"]
    cluster.run("sbatch", *urgent)
    job.wait_for_training(4, run=1)
    # From 24.05 on, Slurm remembers the grace period, and itself requeues the job at its next exit.
    remembers = partition == "graceful" and cluster.run("sbatch", "-V").split()[1] >= "24.05"
    assert job.finish() == ("COMPLETED", 2 if remembers else 1)
    job.check_steps()


def test_a_requeue_and_then_a_sigterm_each_resume(cluster, submit):
    job = submit("--nodes=3", command=SLOW_SAVE)
    job.wait_for_training(3)
    cluster.run("scontrol", "requeue", job.id)
    job.wait_for_training(3, run=1)
    cluster.run("scancel", "--signal=TERM", job.id)
    job.wait_for_training(3, run=2)
    assert job.finish() == ("COMPLETED", 2)
    job.check_steps()


def test_a_drained_job_that_may_not_be_requeued_does_not_pass_for_finished(cluster, submit):
    job = submit("--nodes=2", "--no-requeue")
    job.wait_for_training(2)
    cluster.run("scancel", "--signal=TERM", job.id)
    assert job.wait_for_end() == ("CANCELLED", 0)
    assert job.records("save")[-1].step == job.step()


def test_one_task_of_an_array_is_requeued_alone(cluster, submit):
    # Slurm gives the array's own id to its last task.
    job = submit("--array=0-1", command=["sh", "-c", "touch $SLURM_ARRAY_TASK_ID; exec sleep 600"])
    wait_for(lambda: len(list(job.directory.glob("[01]"))) == 2, "both tasks to start")
    cluster.run("scancel", "--signal=TERM", f"{job.id}_1")
    wait_for(lambda: cluster.field(f"{job.id}_1", "Restarts") == "1", "the requeue")
    assert cluster.field(f"{job.id}_0", "Restarts") == "0"


def test_a_trainer_that_keeps_failing_fails_the_job(submit):
    job = submit("--nodes=2", command=["sh", "-c", "hostname >>starts; exit 3"], MAX_RESTARTS=2)
    assert job.wait_for_end() == ("FAILED", 0)
    assert sorted((job.directory / "starts").read_text().split()) == ["n1"] * 3 + ["n2"] * 3


@pytest.mark.parametrize("layout", [{"NODES_PER_REPLICA": 2}, {"LIGHTSHIP_MIN_REPLICAS": 2}])
def test_a_node_that_cannot_train_without_one_that_has_given_up_is_stopped(submit, layout):
    one_fails = ["sh", "-c", '[ "$(hostname)" = n1 ] && exec sleep 600; exit 1']
    job = submit("--nodes=2", command=one_fails, MAX_RESTARTS=1, **layout)
    assert job.wait_for_end() == ("FAILED", 0)


def test_a_failure_after_the_last_step_fails_the_job_although_the_other_node_finishes(submit):
    job = submit("--nodes=2", command=["sh", "-c", '"$@" && [ "$(hostname)" = n1 ]', "sh", *PLAIN])
    job.wait_for_training(2)
    assert job.finish() == ("FAILED", 0)
