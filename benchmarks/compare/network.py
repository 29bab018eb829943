"""Hosts with links of a limited rate: network namespaces on a bridge, shaped by the kernel."""

import contextlib
import itertools
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from compare.delay import cable
from compare.processes import Program, Tell, Worker, received_bytes

HUB = "10.77.0.1"
# A link queues this much before it drops packets.
QUEUE_MS = 50

# The kernel removes a namespace's devices some time after its last process, so no name is reused.
_serials = itertools.count()


def _run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


class Host(NamedTuple):
    address: str
    pid: int  # A process that keeps the namespace alive.

    def enter(self) -> None:
        """Moves the calling thread here. torchft tells its peers the host's name."""
        with open(f"/proc/{self.pid}/ns/net") as namespace:
            os.setns(namespace, os.CLONE_NEWNET)
        os.unshare(os.CLONE_NEWUTS)
        socket.sethostname(self.address)
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"

    @contextlib.contextmanager
    def visited(self) -> Iterator[None]:
        """The sockets and the programs that the calling thread makes in the block are here."""
        with open("/proc/thread-self/ns/net") as home, open(f"/proc/{self.pid}/ns/net") as here:
            os.setns(here, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(home, os.CLONE_NEWNET)

    def cut(self) -> None:
        """Takes its link down, so that not even its kernel answers."""
        _run(f"nsenter --target {self.pid} --net ip link set eth0 down")

    def received(self) -> int:
        """The bytes that have come over its link, with all headers."""
        return received_bytes("eth0", self.pid)


class Lan:
    """A bridge in this process's namespace, which has the address HUB on it."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        if len(_run("ip -oneline link show up").splitlines()) > 1:
            raise RuntimeError("this network is not private; use scripts/benchmark")
        self._stack = stack
        self._numbers = itertools.count(2)
        _run("ip link add hub address 02:00:00:00:00:01 type bridge")
        stack.callback(_run, "ip link delete hub")
        _run(f"ip address add {HUB}/24 dev hub")
        _run("ip link set hub up")

    def host(self, rate: float | None = None, *, delay: float = 0) -> Host:
        """Adds a host whose link carries `rate` bytes a second each way, in `delay` seconds."""
        keeper = self._stack.enter_context(
            Program("unshare", "--net", "sh", "-c", "echo ready && exec sleep infinity")
        )
        keeper.line()
        host = Host(f"{HUB.rpartition('.')[0]}.{next(self._numbers)}", keeper.pid)
        port, inside = f"port{next(_serials)}", f"nsenter --target {host.pid} --net"
        if delay:
            self._stack.enter_context(Worker(cable, port, f"{port}far", delay)).result()
            _run(f"ip link set {port}far netns {host.pid} name eth0")
        else:
            _run(f"ip link add {port} type veth peer name eth0 netns {host.pid}")
            self._stack.callback(_run, f"ip link delete {port}")
        _run(f"ip link set {port} master hub up")
        _run(f"{inside} ip address add {host.address}/24 dev eth0")
        _run(f"{inside} ip link set eth0 up")
        _run(f"{inside} ip link set lo up")
        if rate:
            # The bucket holds 4 ms, so a link that was idle gains next to nothing by it.
            burst = max(16_000, round(rate / 250))
            shape = f"root tbf rate {round(8 * rate)}bit burst {burst} latency {QUEUE_MS}ms"
            _run(f"tc qdisc add dev {port} {shape}")
            _run(f"{inside} tc qdisc add dev eth0 {shape}")
        return host


@contextlib.contextmanager
def lan() -> Iterator[Lan]:
    with contextlib.ExitStack() as stack:
        yield Lan(stack)


def _copy(tell: Tell, source: Host, target: Host, length: int) -> None:
    source.enter()
    listener = socket.create_server((source.address, 0))
    target.enter()
    receiver = socket.create_connection(listener.getsockname())
    sender, _ = listener.accept()
    start = time.monotonic()
    threading.Thread(target=sender.sendall, args=[bytes(length)]).start()
    assert receiver.recv_into(bytearray(length), 0, socket.MSG_WAITALL) == length
    tell(length / (time.monotonic() - start))


def copy_rate(source: Host, target: Host, length: int) -> float:
    """The bytes a second of a plain TCP copy of that many."""
    with Worker(_copy, source, target, length) as copier:
        return float(copier.result())


def plain_rate(sending: float | None, receiving: float) -> float:
    """The same between new hosts with such links."""
    with lan() as network:
        return copy_rate(network.host(sending), network.host(receiving), int(2 * receiving))
