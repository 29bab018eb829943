"""What a step costs when nothing fails."""

import contextlib
import json
import time
from collections.abc import Iterable
from itertools import islice, pairwise
from typing import Any

import torch
from torch import nn

from compare import contenders, tasks
from compare.contenders import Contender, ReplicaConfig, State, Tuned
from compare.processes import BINARIES, Program, Tell, free_address, results, serving

LOAD = BINARIES / "load_benchmark"
COORDINATED = 4
TRAINING = 2
LAYERS, WIDTH, BATCH = 6, 2048, 64
# The contenders take turns, so that a slow minute on the machine falls on all of them.
TURNS = 3


def _durations(steps: Iterable[object], warm_up: int, count: int) -> list[float]:
    ends = [time.monotonic() for _ in islice(steps, warm_up, warm_up + count + 1)]
    return [after - before for before, after in pairwise(ends)]


def _idle(tell: Tell, index: int, contender: Contender, address: str, count: int) -> None:
    steps = contender.idle(ReplicaConfig(address, index, COORDINATED), State(dict, lambda _: None))
    tell(_durations(filter(None, steps), count // 10, count))


def _native(*arguments: object) -> list[float]:
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Program(LOAD, *arguments)) for _ in range(COORDINATED)]
        clients[0].line()
        return list(json.loads(clients[0].line()))


def coordination(share: float, tuned: Tuned) -> dict[str, Any]:
    count = max(50, round(1000 * share))
    times: dict[str, list[float]] = {}
    for _ in range(TURNS):
        for contender in [*contenders.AT_DEFAULTS, tuned.torchft]:
            with contender.lighthouse(COORDINATED) as lighthouse:
                first, *_ = results(COORDINATED, _idle, contender, lighthouse.address, count)
            times.setdefault(contender.name, []).extend(first)
        with contenders.LIGHTSHIP.lighthouse(COORDINATED) as lighthouse:
            first = _native("trainer", lighthouse.address, 3 * count, COORDINATED)
            times.setdefault("Lightship, C++", []).extend(first)
        with serving(LOAD, "serve-barrier", COORDINATED) as barrier:
            first = _native("barrier", barrier.address, 3 * count, 1)
            times.setdefault("bare barrier", []).extend(first)
    return times


def _train(tell: Tell, index: int, contender: Contender | None, address: str, count: int) -> None:
    model = nn.Sequential(*(m for _ in range(LAYERS) for m in (nn.Linear(WIDTH, WIDTH), nn.ReLU())))
    inputs = torch.randn(BATCH, WIDTH)

    def compute(module: nn.Module, _: int) -> float:
        loss = module(inputs).square().mean()
        loss.backward()
        return float(loss.item())

    train = contenders.train_stock if contender is None else contender.train
    steps = train(ReplicaConfig(address, index, TRAINING), tasks.with_sgd(model, compute))
    tell(_durations((attempt for attempt in steps if attempt.committed), 4, count))


def step_time(share: float) -> dict[str, Any]:
    count = max(3, round(15 * share))
    times: dict[str, list[float]] = {}
    for _ in range(TURNS):
        for contender in contenders.AT_DEFAULTS:
            with contender.lighthouse(TRAINING) as lighthouse:
                first, *_ = results(TRAINING, _train, contender, lighthouse.address, count)
            times.setdefault(contender.name, []).extend(first)
        first, *_ = results(TRAINING, _train, None, free_address(), count)
        times.setdefault("stock DDP", []).extend(first)
    return times
