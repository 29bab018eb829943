"""Servers and trainers on loopback, each from the tree that the test chooses."""

import contextlib
import json
import re
import signal

from harness import OPTIONS, Process, wait_until
from tree import output_of

FOREVER = 10**9


class Server(Process):
    def __init__(self, tree, arguments, variables):
        super().__init__([tree.binary, *arguments], tree.environment() | variables)
        self._tree = tree

    @property
    def address(self):
        return self.wait_for_text("listening on ").split()[-1]

    @property
    def url(self):
        return re.search(r"http://[^/]+", self.wait_for_text("http://"))[0]

    def ask(self, command, *flags):
        """The objects that `lightship status` or `lightship events` prints."""
        arguments = [command, "--json", "--address", self.address, "--timeout=60s", *flags]
        lines = output_of(self._tree.binary, *arguments, env=self._tree.environment())
        return [json.loads(line) for line in lines.splitlines()]

    def history(self, kind):
        events = self.ask("events", "--limit=10000")
        return [event for event in events if event["kind"] == f"KIND_{kind.upper()}"]

    def stop(self):
        self.signal(signal.SIGTERM)
        self.wait()


class Trainer(Process):
    """One of the frozen programs, as a replica of one rank."""

    def commits(self):
        """The step and the weights of each commit that it has reported."""
        lines = [line.split() for line in self.output.splitlines() if line.startswith("step ")]
        return [(int(step), [float(w) for w in weights]) for _, step, *weights in lines]

    def steps(self):
        return [step for step, _ in self.commits()]

    def await_commits(self, count=5):
        """Waits for that many more."""
        goal = len(self.steps()) + count
        self._await(lambda: len(self.steps()) >= goal, f"{count} more commits")

    def drain(self):
        self.signal(signal.SIGTERM)
        self.wait()


class Deployment(contextlib.ExitStack):
    """Starts processes, and ends them on leaving. It prints their output, for a test that fails."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def keep(self, process, title):
        self.callback(lambda: print(f"--- {title}\n{process.output[-3000:]}"))
        self.callback(process.close)
        return process

    def serve(self, tree, command, *flags, listen="127.0.0.1:0", variables=None):
        arguments = [command, "--listen", listen, "--http=127.0.0.1:0", *flags]
        server = self.keep(Server(tree, arguments, variables or {}), f"{command} of {tree.source}")
        server.wait_for_text("listening on ")
        return server

    def checkpoints(self, program, replica):
        """Replicas share no checkpoints, so a new one can catch up only by a heal."""
        return self.folder / f"{program}-{replica}"

    def train(self, tree, program, replica, address, steps=FOREVER, **options):
        """Starts a replica of the job that is named after the program."""
        command = [*tree.program(program, self.folder), str(steps)]
        options = {**OPTIONS, "address": address, "job": program, "replica": replica, **options}
        trainer = Trainer(
            [*command, self.checkpoints(program, replica)], tree.environment(**options)
        )
        return self.keep(trainer, f"{program}, replica {replica}, of {tree.source}")


def await_heal(lighthouse, replica):
    """The donor of a replica's latest heal, once it has had one."""
    heals = wait_until(
        lambda: [e for e in lighthouse.history("heal") if e["replica"] == replica],
        f"the heal of {replica}",
    )
    return heals[-1]["heal"]["donor"]
