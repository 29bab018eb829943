"""Measures how the cost of an audit and of a heal grows with the number of PyTorch tensors.

Two real replicas train a model of many small blocks with AdamW. A block has five tensors: a
parameter of 1 KiB, the optimizer's three for it, and a buffer. A batch also sleeps, as a host does
while its accelerator works, which is when a rolling heal moves. Each figure is the processor time
of both replicas together in seconds, less what as many plain steps take.
"""

import argparse
import json
import os
import subprocess
import sys
import time

import torch
from torch import nn

from lightship import StateError
from lightship.torch import Replica

TENSORS_IN_A_BLOCK = 5
TIMED_STEPS = 3
COMPUTE_SECONDS_PER_TENSOR = 20e-6


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down_projection_weight = nn.Parameter(torch.randn(256))
        self.register_buffer("tokens_routed", torch.randn(1))


class Trainer:
    def __init__(self, tensors: int, **options: object) -> None:
        self.blocks = nn.ModuleList(Block() for _ in range(tensors // TENSORS_IN_A_BLOCK))
        model = nn.ModuleDict({"decoder_mixture_of_experts": self.blocks})
        self.parameters = list(model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, fused=True)
        self.compute_seconds = COMPUTE_SECONDS_PER_TENSOR * tensors
        start = time.process_time()
        self.replica = Replica(model, self.optimizer, **options)  # type: ignore[arg-type]
        self.register_seconds = time.process_time() - start

    def step(self) -> float:
        """Returns the processor time that it took."""
        start = time.process_time()
        self.replica.start_step()
        self.optimizer.zero_grad()
        for _ in self.replica.batches():
            time.sleep(self.compute_seconds)
            torch.stack([each.dot(each) for each in self.parameters]).sum().backward()
        if self.replica.commit():
            self.optimizer.step()
        return time.process_time() - start

    def plain_step(self) -> float:
        return min(self.step() for _ in range(TIMED_STEPS))


def audit(tensors: int, name: str) -> dict[str, float]:
    """The steps before the first regular audit are the plain ones."""
    every = 3 + TIMED_STEPS
    trainer = Trainer(tensors, min_replicas=2, audit_every=every)
    while trainer.replica.step < 3:
        trainer.step()
    plain = trainer.plain_step()
    audited = trainer.step()
    while trainer.replica.step < 2 * every:
        trainer.step()
    if name == "b":
        trainer.parameters[-1].data[0] += 1
    start = time.process_time()
    try:
        while True:
            trainer.step()
    except StateError as error:
        if f".{len(trainer.blocks) - 1}.down_projection_weight" not in str(error):
            raise
    return {
        "A plain step": plain,
        "Making the `Replica`": trainer.register_seconds,
        "An audit that passes": audited - plain,
        "An audit that names a tensor": time.process_time() - start - plain,
    }


def heal(tensors: int, name: str, mode: str) -> dict[str, float]:
    """The donor a has stepped before b joins, and waits for its input to end until b is there."""
    trainer = Trainer(tensors, heal=mode, audit_every=0)
    if name == "a":
        trainer.step()
    print("ready", flush=True)
    sys.stdin.read()
    steps = [trainer.step()]
    while trainer.replica.num_participants < 2:
        steps.append(trainer.step())
    plain = trainer.plain_step()
    trainer.replica.finish()
    return {f"A {mode} heal": sum(steps) - len(steps) * plain}


def measure(address: str, tensors: int, case: str) -> dict[str, float]:
    shared = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "LIGHTSHIP_ADDRESS": address,
        "LIGHTSHIP_JOB": f"{case}-{tensors}",
        "LIGHTSHIP_HEARTBEAT_TIMEOUT": "60",
        "LIGHTSHIP_STRAGGLER_TIMEOUT": "600",
        "LIGHTSHIP_LOG_LEVEL": "off",
    }
    trainers: list[subprocess.Popen[str]] = []
    try:
        for name in "ab":
            trainer = subprocess.Popen(
                [sys.executable, __file__, f"--train={case}", f"--tensors={tensors}"],
                env={**shared, "LIGHTSHIP_REPLICA": name},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            trainers.append(trainer)
            if case != "audit" and trainer.stdout:
                trainer.stdout.readline()
        for trainer in reversed(trainers):
            if trainer.stdin:
                trainer.stdin.close()
        a, b = (json.load(trainer.stdout) for trainer in trainers if trainer.stdout)
        return {row: a[row] + b[row] for row in a}
    finally:
        for trainer in trainers:
            trainer.kill()
            trainer.wait()


def report(address: str, sizes: list[int], cases: list[str]) -> None:
    print(f"| Seconds | {' | '.join(f'{size:,} tensors' for size in sizes)} |")
    print("|---|" + "--:|" * len(sizes))
    for case in cases:
        columns = [measure(address, size, case) for size in sizes]
        for row in columns[0]:
            print(f"| {row} | {' | '.join(f'{each[row]:.2f}' for each in columns)} |", flush=True)


def main() -> None:
    cases = ["audit", "blocking", "rolling"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", nargs="?", default="lightship", help="the lightship program")
    parser.add_argument("--tensors", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--cases", choices=cases, nargs="+", default=cases)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if case := arguments.train:
        tensors, name = arguments.tensors[0], os.environ["LIGHTSHIP_REPLICA"]
        print(json.dumps(audit(tensors, name) if case == "audit" else heal(tensors, name, case)))
        return
    options = ["--listen=127.0.0.1:0", "--http=off", "--store=memory:", "--log-level=off"]
    command = [arguments.binary, "lighthouse", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as lighthouse:
        try:
            address = next(s for s in lighthouse.stdout or () if "listening on" in s).split()[-1]
            report(address, arguments.tensors, arguments.cases)
        finally:
            lighthouse.kill()


if __name__ == "__main__":
    main()
