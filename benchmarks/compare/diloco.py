"""Overlapped DiLoCo between distant hosts: the share of their time that the replicas compute."""

import contextlib
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import nn
from torchft import local_sgd

from compare import network
from compare.contenders import Lightship, ReplicaConfig, State, Torchft
from compare.processes import Tell, Worker
from lightship.torch import DiLoCo

REPLICAS = 4
LINK = 100e6 / 8
ROUND_TRIP = 0.1
# The model is 20 matrices of a million weights.
FRAGMENTS, LAYERS, WIDTH = 4, 5, 1000
STEP_SECONDS = 0.25
SYNC_EVERY, DELAY, BLEND = 100, 20, 0.5
WINDOW = SYNC_EVERY // FRAGMENTS
# In windows. The first has the job's start in it, and shows who is slow.
WARM_UP, MEASURED, MEASURED_WITH_A_KILL = 1, 8, 12

CASES = ("steady", "one at half speed", "a kill and a restart")
SYSTEMS: list[Lightship | Torchft] = [
    Lightship("Lightship, int4", {"wire": "int4", "balance": "speed"}),
    Lightship("Lightship, fp32", {"balance": "speed"}),
    # It quantizes only on a GPU. Its timeout has to outlast a heal, which takes most of that.
    Torchft("torchft", (), {"use_async_quorum": False, "timeout": timedelta(seconds=30)}),
]


class InnerStep(NamedTuple):
    number: int
    start: float
    end: float


def _inner_steps(
    system: Lightship | Torchft, config: ReplicaConfig, model: nn.Sequential
) -> Iterator[int]:
    """Yields for the compute of each inner step, which is a sleep. Its update changes nothing."""
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    outer = [torch.optim.SGD(f.parameters(), lr=0.7, momentum=0.9, nesterov=True) for f in model]
    if isinstance(system, Lightship):
        overlap: dict[str, Any] = {"delay": DELAY, "blend": BLEND, **system.options_for(config)}
        diloco = DiLoCo(model, inner, outer, sync_every=SYNC_EVERY, fragments=[*model], **overlap)
        yield from diloco.steps()
        return
    with (
        system.manager(config, State(model.state_dict, model.load_state_dict)) as manager,
        local_sgd.DiLoCo(
            manager,
            [*model],
            inner,
            outer,
            SYNC_EVERY,
            pin_memory=False,
            fragment_sync_delay=DELAY,
            fragment_update_alpha=BLEND,
        ),
    ):
        while True:
            yield manager.current_step() * WINDOW
            inner.step()


def _train(
    tell: Tell, system: Lightship | Torchft, host: network.Host, config: ReplicaConfig, slow: bool
) -> None:
    host.enter()
    torch.manual_seed(0)
    model = nn.Sequential(
        *(
            nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
            for _ in range(FRAGMENTS)
        )
    )
    noise = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(config.number))
    moved_in = -1
    for number in _inner_steps(system, config, model):
        start = time.monotonic()
        # All the weights move once in a window, so that a heal has all of them to carry.
        if moved_in != number // WINDOW:
            moved_in = number // WINDOW
            for parameter in model.parameters():
                parameter.detach().add_(noise, alpha=1e-3)
        time.sleep(max(0, start + STEP_SECONDS * (1 + slow) - time.monotonic()))
        tell(InnerStep(number, start, time.monotonic()))


def _reach(worker: Worker, window: int) -> float:
    """Waits for a worker to begin a window, and returns when it did."""
    worker.wait_for(lambda told: told and told[-1].number >= window * WINDOW)
    return float(next(step.start for step in worker.told if step.number >= window * WINDOW))


def _computing(steps: list[InnerStep], start: float, end: float) -> float:
    busy = sum(max(0, min(step.end, end) - max(step.start, start)) for step in steps)
    return busy / (end - start)


def _run(system: Lightship | Torchft, case: str, share: float) -> dict[str, Any]:
    kills = case == CASES[2]
    windows = max(3, round(share * (MEASURED_WITH_A_KILL if kills else MEASURED)))
    with network.lan() as lan, contextlib.ExitStack() as stack:
        # A round trip crosses two hosts' links twice. The lighthouse is as far away as any peer.
        *hosts, far = (lan.host(LINK, delay=ROUND_TRIP / 4) for _ in range(REPLICAS + 1))
        with far.visited():
            address = stack.enter_context(system.lighthouse(REPLICAS - kills, far.address)).address

        def start(number: int) -> Worker:
            slow = case == CASES[1] and number == REPLICAS - 1
            config = ReplicaConfig(address, number, REPLICAS - kills)
            return stack.enter_context(Worker(_train, system, hosts[number], config, slow))

        workers = [start(number) for number in range(REPLICAS)]
        began = _reach(workers[0], WARM_UP)
        if kills:
            # It dies in the middle of a reduction, a quarter of a second after that has begun.
            _reach(workers[-1], WARM_UP + 1)
            sent = len(workers[-1].told) + WINDOW - DELAY
            workers[-1].wait_for(lambda told: len(told) >= sent)
            workers.pop().kill()
            killed, restarted = time.monotonic(), start(REPLICAS - 1)
            back = _reach(restarted, 1)
            # However long the heal has taken, the time that it costs the others is in the measure.
            windows = max(windows, restarted.told[-1].number // WINDOW + 2 - WARM_UP)
        ended = _reach(workers[0], WARM_UP + windows)
        for worker in workers:
            worker.wait_for(lambda told: told[-1].end >= ended)
        found: dict[str, Any] = {"computing": [_computing(w.told, began, ended) for w in workers]}
        if kills:
            found["back_after"] = back - killed
        return found


def computing(share: float) -> dict[str, Any]:
    return {case: {each.name: _run(each, case, share) for each in SYSTEMS} for case in CASES}
