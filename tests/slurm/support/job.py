"""A job that train.sbatch runs, as Slurm and the trainers' records show it."""

import sys
from collections import defaultdict
from pathlib import Path

import pytest

import model
import records
from waiting import wait_for

HERE = Path(__file__).resolve().parent
SCRIPT = HERE.parents[2] / "deploy/slurm/train.sbatch"
PLAIN = [sys.executable, HERE / "plain_trainer.py"]
TORCH = [sys.executable, HERE / "torch_trainer.py"]
ENDED = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "PREEMPTED", "NODE_FAIL"}


class Job:
    def __init__(self, cluster, directory, *flags, command=PLAIN, **variables):
        self.cluster = cluster
        self.directory = directory
        directory.mkdir(exist_ok=True)
        records.set_last_step(directory, 10**6)
        # So that no trainer is dropped for being starved.
        patient = {"LIGHTSHIP_HEARTBEAT_TIMEOUT": "8s", "OMP_NUM_THREADS": "1"}
        self.id = cluster.run(
            *["sbatch", "--parsable", '--job-name=Zoë\'s "long" run', *flags, SCRIPT, *command],
            directory=directory,
            variables=patient | {name: str(value) for name, value in variables.items()},
        ).strip()

    def field(self, name):
        return self.cluster.field(self.id, name)

    def records(self, event):
        return records.read(self.directory, event)

    def output(self, node):
        """What a node has written. `node` may be a pattern."""
        files = self.directory.glob(f"slurm-{self.id}.out.{node}")
        return "".join(file.read_text() for file in files)

    def step(self):
        return max((commit.step for commit in self.records("commit")), default=0)

    def wait_for_training(self, ranks, run=0):
        """Waits until that many ranks commit a step together, and returns their records."""
        after = self.step() + 3

        def together():
            assert self.field("JobState") not in ENDED
            by_step = defaultdict(list)
            for commit in self.records("commit"):
                if commit.step > after and commit.run == run:
                    by_step[commit.step].append(commit)
            # The latest step's records may not all be written yet.
            by_step.pop(max(by_step, default=None), None)
            return next((commits for commits in by_step.values() if len(commits) == ranks), None)

        return wait_for(together, f"{ranks} ranks to train in run {run}")

    def wait_for_end(self):
        """Returns the job's last state, and how often it was requeued."""
        wait_for(lambda: self.field("JobState") in ENDED, "the job to end")
        return self.field("JobState"), int(self.field("Restarts"))

    def finish(self):
        """Lets the trainers reach their last step, and returns what `wait_for_end` does."""
        last = self.step() + 15
        records.set_last_step(self.directory, last)
        end = self.wait_for_end()
        assert self.step() == last
        assert self.records("finished")
        assert not list(self.directory.glob(".lightship-*"))
        return end

    def check_steps(self, ranks_per_replica=1):
        """Each step was committed once, and gave the weight that an unbroken run has."""
        expected = list(model.weights(self.step(), ranks_per_replica))
        occasions = defaultdict(set)
        for commit in self.records("commit"):
            occasions[commit.step].add((commit.run, commit.epoch))
            assert commit.weight == pytest.approx(expected[commit.step - 1], abs=1e-9), commit
        assert expected, "no step was committed"
        assert sorted(occasions) == list(range(1, len(expected) + 1)), "steps are missing"
        repeated = sorted(step for step, times in occasions.items() if len(times) > 1)
        assert not repeated, f"steps {repeated} were committed again"
