"""One lighthouse with many simulated replicas."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from compare import contenders
from compare.processes import (
    Program,
    Server,
    Tell,
    Worker,
    cpu_seconds,
    loopback_bytes,
    serving,
    status,
)
from compare.steps import LOAD


class Shape(NamedTuple):
    replicas: int
    ranks: int
    ranks_per_node: int

    @property
    def streams(self) -> int:
        return self.replicas * self.ranks // self.ranks_per_node

    def __str__(self) -> str:
        return f"{self.replicas:,} replicas of {self.ranks:,} on {self.streams:,} streams"


LARGE = [Shape(128, 1024, 64), Shape(4096, 32, 32), Shape(128, 1024, 8), Shape(4096, 32, 8)]
GROWTH = [100, 250, 500, 1000]
REPLICA_SIZES = [8, 32, 128, 1024]


def _phase(server: Server, times: Callable[[], list[float]]) -> dict[str, Any]:
    """What the server and the loopback spend on each of the things that `times` times."""
    cpu, moved = cpu_seconds(server.pid), loopback_bytes()
    seconds = times()
    count = max(1, len(seconds))
    return {
        "seconds": seconds,
        "cpu": (cpu_seconds(server.pid) - cpu) / count,
        "bytes": (loopback_bytes() - moved) / count,
    }


def _load(server: Server, clients: Program, *phases: str) -> dict[str, Any]:
    found = {phase: _phase(server, lambda: json.loads(clients.line())) for phase in phases}
    return found | {"peak_KiB": status(server.pid, "VmHWM")}


def _barrier(streams: int, rounds: int) -> dict[str, Any]:
    with (
        serving(LOAD, "serve-barrier", streams) as server,
        Program(LOAD, "barrier", server.address, rounds, streams) as clients,
    ):
        clients.line()
        return _load(server, clients, "round")


def _swarm(shape: Shape, rounds: int, losses: int, pauses: int = 0) -> dict[str, Any]:
    """Ends with a failover, to a lighthouse that starts in the place of the killed one."""
    with contenders.file_store() as store, contextlib.ExitStack() as first:
        leader = first.enter_context(contenders.lighthouse_at("127.0.0.1:0", store))
        with Program(LOAD, "swarm", leader.address, rounds, *shape, losses, pauses) as swarm:
            swarm.line()
            found = _load(leader, swarm, "round", "loss", "pause")
            first.close()
            with contenders.lighthouse_at(leader.address, store) as successor:
                swarm.say(successor.address)
                after = _load(successor, swarm, "failover")
    return found | after | {"peak_KiB": max(found["peak_KiB"], after["peak_KiB"])}


def large(share: float) -> dict[str, Any]:
    found = {}
    for shape in LARGE:
        rounds = max(3, round(20 * share))
        floor = _barrier(shape.streams, rounds)
        ours = _swarm(shape, rounds, losses=max(1, round(3 * share)), pauses=1)
        found[str(shape)] = {"bare barrier": floor, "Lightship": ours}
    return found


def _field(number: int, payload: bytes) -> bytes:
    assert len(payload) < 128
    return bytes([number << 3 | 2, len(payload)]) + payload


def _quorum_request(index: int) -> bytes:
    """torchft's request for a quorum, with a name and addresses as long as its managers send."""
    texts = [f"r{index}:{index:036}", "http://localhost:40000", "127.0.0.1:40001"]
    member = b"".join(_field(number, text.encode()) for number, text in enumerate(texts, 1))
    return _field(1, member + bytes([5 << 3, 1]))  # world_size = 1


def _ask_torchft(tell: Tell, server: Server, replicas: int, rounds: int) -> None:
    """Times torchft's quorums. It sends no heartbeats and parses no answers, favouring torchft."""
    import grpc  # It cannot be imported before a fork.

    async def connect() -> list[Any]:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        channels = [grpc.aio.insecure_channel(server.address, options) for _ in range(replicas)]
        return [channel.unary_unary("/torchft.LighthouseService/Quorum") for channel in channels]

    async def one_round() -> float:
        start = time.monotonic()
        pairs = zip(calls, requests, strict=True)
        await asyncio.gather(*(call(request, timeout=120) for call, request in pairs))
        return time.monotonic() - start

    requests = [_quorum_request(index) for index in range(replicas)]
    with asyncio.Runner() as runner:
        calls = runner.run(connect())
        runner.run(one_round())
        tell({"round": _phase(server, lambda: [runner.run(one_round()) for _ in range(rounds)])})


def growth(share: float) -> dict[str, Any]:
    found: dict[str, dict[str, Any]] = {"Lightship": {}, "torchft": {}}
    for replicas in GROWTH:
        found["Lightship"][str(replicas)] = _swarm(
            Shape(replicas, 1, 1), round(100_000 * share / replicas), losses=10
        )
        with (
            contenders.TORCHFT.lighthouse(replicas) as lighthouse,
            Worker(
                _ask_torchft, lighthouse, replicas, max(3, round(5000 * share / replicas))
            ) as ask,
        ):
            found["torchft"][str(replicas)] = ask.result()
    return found


def replica_size(share: float) -> dict[str, Any]:
    """32 replicas on nodes of 8 ranks."""
    return {
        "Lightship": {
            str(ranks): _swarm(Shape(32, ranks, 8), max(3, round(20_000 * share / ranks)), losses=4)
            for ranks in REPLICA_SIZES
        }
    }
