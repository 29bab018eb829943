"""What the replicas train. torchrun's workers load this too, so it imports no contender."""

import runpy
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from compare.rows import amount

EXAMPLE = Path(__file__).parents[2] / "examples" / "pytorch" / "transformer.py"
WIDTH = 256
BALLAST_TENSOR_BYTES = 16 << 20
SEQUENCES = 48


class Task(NamedTuple):
    """One replica's share of a job."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    # Runs the batch of that index forward and backward through the module, and returns its loss.
    compute: Callable[[nn.Module, int], float]
    # More state, which a heal and a checkpoint carry and no step changes.
    ballast: dict[str, torch.Tensor]

    def save(self) -> object:
        return self.model.state_dict(), self.optimizer.state_dict(), self.ballast

    def load(self, saved: tuple[dict[str, torch.Tensor], ...]) -> None:
        self.model.load_state_dict(saved[0])
        self.optimizer.load_state_dict(saved[1])
        for name, tensor in self.ballast.items():
            tensor.copy_(saved[2][name])

    def check_ballast(self) -> None:
        """Fails unless the ballast is that of the job's first replicas."""
        if any(tensor[-1] != _ballast(n, 0, -1) for n, tensor in enumerate(self.ballast.values())):
            raise RuntimeError("this replica trains without the job's state")


def _ballast(number: int, start: int, first: int = 0) -> torch.Tensor:
    """A tensor from element `first` on. No part equals another, so a heal has to move them all."""
    length = BALLAST_TENSOR_BYTES // 4
    return torch.arange(first % length, length, dtype=torch.int32).add_(number * length + start)


def with_sgd(model: nn.Module, compute: Callable[[nn.Module, int], float]) -> Task:
    return Task(model, torch.optim.SGD(model.parameters(), lr=1e-4), compute, {})


class Sleeping(NamedTuple):
    """One small layer, whose compute is a sleep."""

    seconds: float
    ballast_bytes: int = 0

    @property
    def state_bytes(self) -> int:
        return 4 * (WIDTH + 1) * WIDTH + self.ballast_bytes

    def __str__(self) -> str:
        compute = f"{1000 * self.seconds:.0f} ms of" if self.seconds else "no"
        return f"{amount(self.state_bytes)} of state, {compute} compute"

    def build(self, start: int) -> Task:
        """A replica that restarts gives another `start` than 0, and so has other ballast."""
        torch.manual_seed(0)
        inputs = torch.randn(8, WIDTH)

        def compute(module: nn.Module, _: int) -> float:
            loss = module(inputs).square().mean()
            time.sleep(self.seconds)
            loss.backward()
            return float(loss.item())

        tensors = range(self.ballast_bytes // BALLAST_TENSOR_BYTES)
        ballast = {f"ballast {n}": _ballast(n, start) for n in tensors}
        return with_sgd(nn.Linear(WIDTH, WIDTH), compute)._replace(ballast=ballast)


class Language(NamedTuple):
    """The example's transformer, which learns the source of Python's standard library."""

    @property
    def state_bytes(self) -> int:
        """AdamW adds two numbers to each weight."""
        return 3 * sum(weights.nbytes for weights in self.build(0).model.parameters())

    def build(self, start: int) -> Task:
        example = runpy.run_path(str(EXAMPLE))
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text = bytearray().join(path.read_bytes() for path in sources)
        runs = torch.frombuffer(text, dtype=torch.uint8).unfold(0, example["CONTEXT"] + 1, 1)
        torch.manual_seed(start)
        model = example["Transformer"]()

        def compute(module: nn.Module, index: int) -> float:
            # The index decides the samples and the dropout, whoever computes the batch.
            torch.manual_seed(index)
            batch = runs[torch.randint(len(runs), [SEQUENCES])].long()
            loss = functional.cross_entropy(module(batch[:, :-1]).mT, batch[:, 1:])
            loss.backward()
            return loss.item()

        return Task(model, torch.optim.AdamW(model.parameters(), lr=3e-3), compute, {})


Recipe = Sleeping | Language

SMALL = Sleeping(0.1)
BARE = Sleeping(0)
LARGE = Sleeping(0.1, 1 << 30)
