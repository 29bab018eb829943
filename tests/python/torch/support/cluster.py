"""The test's side of a job of PyTorch trainers."""

import inspect
import signal
import uuid

import harness
from fork_server import Forked


class Ranks(list):
    """The processes of one replica."""

    def wait(self, status=0):
        for rank in self:
            rank.wait(status)
        return self

    def kill(self, first=0):
        """One rank dies, and a supervisor then ends the rest."""
        for rank in (self[first], *self):
            rank.kill()

    def died(self):
        return self.wait(-signal.SIGKILL)

    def events(self, event="commit", **fields):
        return self[0].events(event, **fields)

    def contributed(self, **fields):
        """Waits until every rank has applied a step to which it contributed."""
        first, *_ = [rank.wait_for("commit", contributing=True, **fields) for rank in self]
        return first


class Cluster:
    def __init__(self, server, job, scratch, options):
        self._server = server
        self._job = job
        self.scratch = scratch
        self.options = job.options
        self.options.update(options)

    def start(self, function, index=0, ranks=1, **keywords):
        """Starts the replica `index`, whose ranks call a module-level function."""
        body = getattr(function, "body", function)
        command = [inspect.getfile(body), body.__name__, keywords]
        shared = {
            "TEST_SCRATCH": str(self.scratch),
            "TEST_STORE": str(self.scratch / f"store-{uuid.uuid4().hex}"),
            "GLOO_SOCKET_IFNAME": "lo",
            "WORLD_SIZE": str(ranks),
            **harness.environment(replica=f"r{index}", **self.options),
        }
        started = [Forked(self._server, command, shared | {"RANK": str(n)}) for n in range(ranks)]
        self._job.processes += started
        return Ranks(started)

    def start_all(self, function, replicas, ranks=1, **keywords):
        return [self.start(function, index, ranks, **keywords) for index in range(replicas)]

    def run(self, function, replicas=1, ranks=1, **keywords):
        """Runs a job of exactly that many replicas to its end."""
        self.options.update(min_replicas=replicas, max_replicas=replicas)
        return wait(self.start_all(function, replicas, ranks, **keywords))


def wait(replicas):
    """Fails as soon as any rank does, since the others would wait for it."""
    running = [rank for replica in replicas for rank in replica]
    while running:
        ended = harness.wait_until(lambda: next(filter(Forked._ending, running), None), "an exit")
        running.remove(ended.wait())
    return replicas


def stop(replicas):
    """Ends a job whose trainers loop over training.until_stopped."""
    replicas[0][0].resume()
    return wait(replicas)


def on_replicas(replicas=1, ranks=1):
    """Runs the body of a test on every rank. With None, a parameter `replicas` gives the number."""

    def decorate(body):
        def test(cluster, **parameters):
            cluster.run(body, parameters.pop("replicas", replicas), ranks, **parameters)

        names = ["cluster", *inspect.signature(body).parameters]
        names += [] if replicas else ["replicas"]
        kind = inspect.Parameter.KEYWORD_ONLY
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.body = body
        return test

    return decorate
