"""Checks that a run through a heal and a resume equals an unbroken one, bit for bit.

A case is a function `build(leg)` that returns a `Program`. Each leg starts from other values, so
whatever a heal or a checkpoint leaves out shows. The donor and the successor are two processes.
"""

import itertools
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from harness import wait_until
from lightship.torch import Checkpoints, Loader, Replica
from training import scratch

FIRST, HEALED, RESUMED = range(3)
# How the successor gets the state: from a donor that leaves, or by joining it for a while.
HEALS = ("handover", "overlapped", "blocking")


@dataclass
class Program:
    model: torch.nn.Module
    optimizers: list
    dataset: object
    loss: Callable
    heal: str
    state: dict = field(default_factory=dict)
    after_update: Callable = lambda replica: None
    batches: int = 1
    batch_size: int = 4
    options: dict = field(default_factory=dict)

    def replica(self, job, **options):
        # Replicas that train together would round differently from one, unless one has no batch.
        if self.heal == "handover":
            options.update(max_replicas=1, global_batches=self.batches)
        else:
            options.update(heal=self.heal, global_batches=1, sync_buffers=True)
        job = f"{os.environ['LIGHTSHIP_JOB']}-{job}"
        return Replica(
            self.model,
            self.optimizers,
            state=self.state,
            seed=3,
            job=job,
            **options,
            **self.options,
        )

    def steps(self, replica, until=None):
        """Yields after each update."""
        loader = Loader(replica, self.dataset, self.batch_size)
        for _ in replica.steps(until):
            for optimizer in self.optimizers:
                optimizer.zero_grad()
            for batch in loader:
                loss = self.loss(batch)
                loss.backward()
                replica.record("loss", loss.item())
            if replica.commit():
                replica.clip_grad_norm_(1.0)
                for optimizer in self.optimizers:
                    optimizer.step()
                self.after_update(replica)
                yield replica.step

    def contents(self):
        """All that the run has led to, read without Lightship."""
        state = {name: each.state_dict() for name, each in self.state.items()}
        optimizers = [each.state_dict() for each in self.optimizers]
        parameters = [(p.requires_grad, p.detach()) for p in self.model.parameters()]
        return [parameters, list(self.model.buffers()), optimizers, state]


def be_donor(name, build):
    program = build(FIRST)
    with program.replica(name) as replica:
        for step in program.steps(replica):
            if step == 3:
                (scratch() / f"{name}-trained").touch()
                wait_until((scratch() / f"{name}-connected").exists, "the successor")
            if step >= 3 and (program.heal == "handover" or replica.num_participants == 2):
                replica.request_drain()
            elif step >= 3:
                time.sleep(0.005)  # This leaves the processor to the successor.
    assert replica.outcome == "drained"


def be_successor(name, build):
    checkpoints = Checkpoints(scratch() / name, every=10_000)
    program = build(HEALED)
    wait_until((scratch() / f"{name}-trained").exists, "the donor")
    with program.replica(name, checkpoints=checkpoints) as replica:
        (scratch() / f"{name}-connected").touch()
        alone = (step for step in program.steps(replica) if replica.is_primary)
        first, saved = itertools.islice(alone, 2)
        replica.finish()
    assert first > 3

    resumed = build(RESUMED)
    with resumed.replica(f"{name}-resumed", checkpoints=checkpoints, max_replicas=1) as replica:
        assert list(resumed.steps(replica, saved + 3)) == [saved + 1, saved + 2, saved + 3]
    shutil.rmtree(checkpoints.directory)

    unbroken = build(FIRST)
    with unbroken.replica(f"{name}-unbroken", max_replicas=1) as replica:
        assert len(list(unbroken.steps(replica, saved + 3))) == saved + 3
    assert_identical(resumed.contents(), unbroken.contents(), name)


def assert_identical(ours, theirs, path):
    assert type(ours) is type(theirs), path
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), path
        for key in ours:
            assert_identical(ours[key], theirs[key], f"{path}/{key}")
    elif isinstance(ours, list | tuple):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_identical(*pair, f"{path}/{index}")
    elif hasattr(ours, "__tensor_flatten__"):
        for inner in ours.__tensor_flatten__()[0]:
            assert_identical(getattr(ours, inner), getattr(theirs, inner), f"{path}.{inner}")
    elif isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.layout, ours.device) == (
            theirs.dtype,
            theirs.layout,
            theirs.device,
        )
        if ours.layout == torch.strided and 0 not in theirs.stride():
            assert ours.stride() == theirs.stride(), path
        assert torch.equal(ours.to_dense(), theirs.to_dense()), path
    else:
        assert ours == theirs, path
