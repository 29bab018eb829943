"""A Job, as Kubernetes and the lighthouses see it."""

import contextlib
import functools
import re

from installation import NAMESPACE as CONTROL_NAMESPACE
from kubectl import conditions, get, kubectl, name_of, node_of, pods
from waiting import PATIENCE, wait_for

NAMESPACE = "training"


class Training:
    """One Job, which is one run of the job of the same name in Lightship."""

    def __init__(self, name, installation, logs):
        self.name = name
        self._installation = installation
        self._logs = logs
        self._steps_seen = []

    def job(self):
        return get("-n", NAMESPACE, "job", self.name)

    def arguments(self):
        return self.job()["spec"]["template"]["spec"]["containers"][0]["args"]

    def pods(self, phase=None):
        """In the order of their indexes, and without those that are being deleted."""
        found = pods(NAMESPACE, f"job-name={self.name}")
        staying = [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]
        return [pod for pod in staying if phase in (None, pod["status"]["phase"])]

    def pods_on(self, node):
        return [pod for pod in self.pods("Running") if node_of(pod) == node]

    def events(self):
        """What all the lighthouses, gone ones too, have logged of the run, in order."""
        lines = self._logs.lines(CONTROL_NAMESPACE, "lighthouse")
        return "\n".join(line for line in lines if self._run in line)

    def step(self):
        return self._progress()[0]

    def await_progress(self, replicas, steps=5):
        """Waits for so many more steps, and for a quorum of that size."""
        first = wait_for("the first step", self.step)

        def arrived():
            step, quorum = self._progress()
            return step >= first + steps and quorum == replicas

        wait_for(f"{steps} steps after step {first}, and {replicas} replicas", arrived)

    def await_completion(self):
        """Waits for as long as steps commit. Returns the steps that the job finished after."""

        def ended():
            return conditions(self.job()) & {"Complete", "Failed"}

        while not ended():
            goal = self.step() + 200
            wait_for(
                "200 steps, or the end", lambda goal=goal: self.step() >= goal or ended(), pause=3
            )
        assert ended() == {"Complete"}, self.job()["status"]
        finished = re.findall(r"finished after (\d+) steps", self.events())
        assert len(finished) == 1, "the Job is complete, but training did not finish once"
        return int(finished[0])

    @contextlib.contextmanager
    def surviving(self, replicas, *, replaced, orderly=True, failures=False):
        """Checks that training goes on at full strength after a fault.

        So many pods must have been replaced, and the Job must count no success, nor a failure
        unless `failures` allows it. In an orderly fault, whoever goes must leave between two steps.
        """
        self.await_progress(replicas)
        pods_before, losses_before = set(map(name_of, self.pods("Running"))), self._losses()
        yield
        self.await_progress(replicas)
        assert len(pods_before - set(map(name_of, self.pods("Running")))) == replaced
        assert not orderly or self._losses() == losses_before, self.events()
        status = self.job()["status"]
        assert not status.get("succeeded") and (failures or not status.get("failed")), status
        self.assert_no_step_undone()

    def assert_no_step_undone(self):
        events = self.events()
        starts = [int(step) for step in re.findall(r"starts at step (\d+)", events)]
        assert starts and starts == sorted(starts), events
        assert not re.search(r"ROLLBACK|gives up its own step|failed the audit", events), events
        assert self._steps_seen == sorted(self._steps_seen)

    def delete(self):
        wait = ["--cascade=foreground", f"--timeout={PATIENCE}s"]
        kubectl("-n", NAMESPACE, "delete", "job", self.name, "--ignore-not-found", *wait)

    @functools.cached_property
    def _run(self):
        return self.job()["metadata"]["uid"]

    def _losses(self):
        return re.findall(r"died or left|was silent for|did not report|was aborted", self.events())

    def _progress(self):
        """The step and the quorum's size, or zeros while the leader does not know them."""
        figures = {}
        for line in self._installation.metrics():
            if f'run_id="{self._run}"' in line:
                figures[line.partition("{")[0]] = float(line.rpartition(" ")[2])
        # Until the quorum has reported to a new leader, that one knows only the step last stored.
        if not figures.get("lightship_commits_total"):
            return 0, 0
        self._steps_seen.append(int(figures["lightship_step"]))
        return self._steps_seen[-1], int(figures["lightship_quorum_size"])
