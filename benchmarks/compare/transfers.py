"""Moving bytes between ranks: allreduce, and healing."""

import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import lightship
from compare import contenders
from compare.contenders import Contender, ReplicaConfig, State
from compare.processes import Tell, Worker, free_address, results, status

ALLREDUCE_BYTES = [4, 64 << 10, 1 << 20, 64 << 20]
HEAL_BYTES = 1 << 30
HEAL_TENSORS = 64
HEALERS = [*contenders.AT_DEFAULTS, contenders.TORCHFT.with_pg_transport()]


def _allreduce(tell: Tell, index: int, size: int, address: str, store: str, share: float) -> None:
    contenders.join_gloo(ReplicaConfig(store, index, size))
    manager = lightship.Manager(address=address, min_replicas=size)
    assert manager.start_step()
    ways: dict[str, Callable[[torch.Tensor], object]] = {
        "Lightship": lambda tensor: manager.allreduce(tensor).wait(),
        "PyTorch's Gloo": lambda tensor: dist.all_reduce(tensor) is None,
    }
    times: dict[int, dict[str, list[float]]] = {}
    for length in ALLREDUCE_BYTES:
        tensor = torch.zeros(length // 4)
        times[length] = {name: [] for name in ways}
        for _ in range(max(1, round(5 * share))):
            for name, reduce in ways.items():
                reduce(tensor)
                for _ in range(4 if length > 1 << 20 else 50):
                    start = time.monotonic()
                    assert reduce(tensor)
                    times[length][name].append(time.monotonic() - start)
    tell(times)


def allreduce(share: float) -> dict[str, Any]:
    times = {}
    for size in (2, 4):
        with contenders.LIGHTSHIP.lighthouse(size) as lighthouse:
            first, *_ = results(size, _allreduce, size, lighthouse.address, free_address(), share)
        times[str(size)] = {str(length): ways for length, ways in first.items()}
    return times


def _state(value: int) -> list[torch.Tensor]:
    count = HEAL_BYTES // HEAL_TENSORS // 4
    return [torch.full([count], value, dtype=torch.float32) for _ in range(HEAL_TENSORS)]


def _copies_since(pid: int, resident: int) -> float:
    return (status(pid, "VmHWM") - resident) * 1024 / HEAL_BYTES


def _hold(tell: Tell, index: int, contender: Contender, address: str, warm: bool) -> None:
    """Replica 0 is the donor, and reports its memory. A joiner reports its heal's cost."""
    state = _state(int(index == 0))
    installed: list[float] = []

    def load(received: list[torch.Tensor]) -> None:
        for mine, theirs in zip(state, received, strict=True):
            mine.copy_(theirs)
        installed.append(time.monotonic())

    steps = contender.idle(
        ReplicaConfig(address, index, 1), State(lambda: state, load), torch.zeros(1)
    )
    next(steps)
    if warm:
        # A virtual machine hands idle pages back to its host, and pays dearly to touch them again.
        # The plain copy touches no new page.
        _state(1)
    resident, start = status(os.getpid(), "VmRSS"), time.monotonic()
    while not next(steps) or (index > 0 and not installed):
        pass
    if index == 0:
        tell(resident)
        for _ in steps:
            time.sleep(0.002)
    assert all(tensor[-1] == 1 for tensor in state)
    tell((installed[0] - start, _copies_since(os.getpid(), resident)))


def _copy_plainly(tell: Tell) -> None:
    source, target = _state(1), _state(0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        receiver = socket.create_connection(listener.getsockname())
        sender, _ = listener.accept()

    def send() -> None:
        for tensor in source:
            sender.sendall(tensor.numpy().data)

    start = time.monotonic()
    threading.Thread(target=send).start()
    for tensor in target:
        assert receiver.recv_into(tensor.numpy().data, 0, socket.MSG_WAITALL) == tensor.nbytes
    tell(time.monotonic() - start)


def heal(share: float) -> dict[str, Any]:
    found: dict[str, dict[str, list[float]]] = {"plain TCP": {"seconds": []}}
    for _ in range(max(1, round(5 * share))):
        with Worker(_copy_plainly) as copier:
            found["plain TCP"]["seconds"].append(copier.result())
        for contender, warm in itertools.product(HEALERS, (False, True)):
            with (
                contender.lighthouse(1) as lighthouse,
                Worker(_hold, 0, contender, lighthouse.address, False) as donor,
            ):
                resident = donor.result()
                with Worker(_hold, 1, contender, lighthouse.address, warm) as joiner:
                    seconds, copies = joiner.result()
                name = f"{contender.name}, warm pages" if warm else contender.name
                row = found.setdefault(name, {"seconds": [], "joiner": [], "donor": []})
                row["seconds"].append(seconds)
                row["joiner"].append(copies)
                row["donor"].append(_copies_since(donor.pid, resident))
    return found
