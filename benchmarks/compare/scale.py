"""One lighthouse with many simulated replicas."""

import asyncio
import json
import time
from typing import Any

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

STREAMS, RANKS_PER_STREAM, LOSSES = 2048, 8, 5
GROWTH = [100, 250, 500, 1000]


class _Meter:
    """Measures the server's CPU time and the loopback's bytes, from its creation to `read`."""

    def __init__(self, server: Server) -> None:
        self._pid = server.pid
        self._cpu, self._bytes = cpu_seconds(server.pid), loopback_bytes()

    def read(self, rounds: list[float]) -> dict[str, Any]:
        return {
            "rounds": rounds,
            "cpu_per_round": (cpu_seconds(self._pid) - self._cpu) / len(rounds),
            "bytes_per_round": (loopback_bytes() - self._bytes) / len(rounds),
        }


def _load(server: Server, role: str, *arguments: int) -> dict[str, Any]:
    with Program(LOAD, role, server.address, *arguments) as clients:
        clients.line()
        meter = _Meter(server)
        found = meter.read(json.loads(clients.line()))
        if role == "swarm":
            found["reforming"] = json.loads(clients.line())
    return found | {"peak_KiB": status(server.pid, "VmHWM")}


def _swarm(rounds: int, replicas: int, ranks: int, losses: int) -> dict[str, Any]:
    with contenders.LIGHTSHIP.lighthouse(replicas) as lighthouse:
        return _load(lighthouse, "swarm", rounds, replicas, ranks, losses)


def large(share: float) -> dict[str, Any]:
    rounds = max(10, round(100 * share))
    with serving(LOAD, "serve-barrier", STREAMS) as barrier:
        floor = _load(barrier, "barrier", rounds, STREAMS)
    return {"bare barrier": floor, "Lightship": _swarm(rounds, STREAMS, RANKS_PER_STREAM, LOSSES)}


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

    async def run() -> None:
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        channels = [grpc.aio.insecure_channel(server.address, options) for _ in range(replicas)]
        calls = [channel.unary_unary("/torchft.LighthouseService/Quorum") for channel in channels]
        requests = [_quorum_request(index) for index in range(replicas)]

        async def one_round() -> float:
            start = time.monotonic()
            pairs = zip(calls, requests, strict=True)
            await asyncio.gather(*(call(request, timeout=120) for call, request in pairs))
            return time.monotonic() - start

        await one_round()
        meter = _Meter(server)
        tell(meter.read([await one_round() for _ in range(rounds)]))

    asyncio.run(run())


def growth(share: float) -> dict[str, Any]:
    found: dict[str, dict[str, Any]] = {"Lightship": {}, "torchft": {}}
    for replicas in GROWTH:
        found["Lightship"][str(replicas)] = _swarm(
            round(200_000 * share / replicas), replicas, 1, 0
        )
        with (
            contenders.TORCHFT.lighthouse(replicas) as lighthouse,
            Worker(
                _ask_torchft, lighthouse, replicas, max(3, round(5000 * share / replicas))
            ) as ask,
        ):
            found["torchft"][str(replicas)] = ask.result()
    return found
