"""What `encrypt` costs, and what several connections to a peer gain."""

import contextlib
import math
import subprocess
import time
from collections.abc import Callable
from typing import Any

import torch

import lightship
from compare import contenders, faults, network, strikes
from compare.network import HUB, Host, Lan
from compare.processes import Tell, Worker
from compare.strikes import Fault

GIGABIT = 125e6
RANKS = 4
REDUCED_BYTES = 64 << 20
HEALED_BYTES = 512 << 20
FLOWS_TO_FILL = 8
# What each rank sends in a ring's allreduce.
SENT_BYTES = 2 * REDUCED_BYTES * (RANKS - 1) / RANKS

ENCRYPTED = contenders.Lightship("Lightship, encrypted", {"encrypt": True})
CONTENDERS = (contenders.LIGHTSHIP, ENCRYPTED)

NewHost = Callable[[Lan], Host]


def _open_host(lan: Lan) -> Host:
    return lan.host(GIGABIT)


def _host_with_limited_flows(lan: Lan) -> Host:
    """Gives each connection in turn a class of its own, with a part of the link's rate."""
    host = lan.host(GIGABIT)
    classes = range(1, 257)
    link, flow = round(8 * GIGABIT), round(8 * GIGABIT / FLOWS_TO_FILL)
    add = "class add dev eth0 parent"
    shaping = [
        "qdisc replace dev eth0 root handle 1: htb",
        f"{add} 1: classid 1:fff htb rate {link} burst 500k cburst 500k quantum 65536",
        *(
            f"{add} 1:fff classid 1:{n:x} htb rate 1mbit ceil {flow} cburst 64k quantum 65536"
            for n in classes
        ),
    ]
    class_of = ", ".join(f"{n}: 1:{n:x}" for n in classes)
    sorting = f"""table inet flows {{ chain out {{
        type filter hook postrouting priority 0
        ct mark 0 ct mark set numgen inc mod {len(classes)} offset 1
        meta priority set ct mark map {{ {class_of} }}
    }}; }}"""
    for command, script in [("tc -batch -", "\n".join(shaping)), ("nft -f -", sorting)]:
        inside = ["nsenter", "--target", str(host.pid), "--net", *command.split()]
        subprocess.run(inside, input=script, text=True, check=True)
    return host


def _reduce(tell: Tell, host: Host, options: dict[str, Any], count: int) -> None:
    host.enter()
    manager = lightship.Manager(min_replicas=RANKS, **options)
    tensor = torch.zeros(REDUCED_BYTES // 4)
    times = []
    for _ in range(count):
        assert manager.start_step()
        start = time.monotonic()
        assert manager.allreduce(tensor).wait()
        times.append(time.monotonic() - start)
        assert manager.should_commit()
    tell(times)


def _allreduces(contender: contenders.Lightship, new_host: NewHost, count: int) -> list[float]:
    """The time of each allreduce of a new job, from its very first."""
    with (
        network.lan() as lan,
        contender.lighthouse(RANKS, HUB) as server,
        contextlib.ExitStack() as stack,
    ):
        options = {**contender.options, "address": server.address}
        workers = [
            stack.enter_context(Worker(_reduce, new_host(lan), options, count))
            for _ in range(RANKS)
        ]
        return [max(times) for times in zip(*(worker.result() for worker in workers), strict=True)]


def _hold(tell: Tell, host: Host, options: dict[str, Any], value: float) -> None:
    """Tells how long its first step took to start, which for the joiner is the heal."""
    host.enter()
    state = torch.full([HEALED_BYTES // 4], value)
    manager = lightship.Manager(audit_every=0, **options)
    manager.register_state("state", state)
    start = time.monotonic()
    for step, _ in enumerate(manager.steps()):
        if step == 0:
            tell(time.monotonic() - start)
        assert state[-1] == 1
        manager.should_commit()
        time.sleep(0.005)


def _heal(contender: contenders.Lightship, new_host: NewHost) -> float:
    with network.lan() as lan, contender.lighthouse(1, HUB) as server:
        options = {**contender.options, "address": server.address}
        with Worker(_hold, new_host(lan), options, 1.0) as donor:
            donor.result()
            with Worker(_hold, new_host(lan), options, 0.0) as joiner:
                return float(joiner.result())


def _transfers(new_host: NewHost, share: float) -> dict[str, Any]:
    found = {}
    for contender in CONTENDERS:
        first, *later = _allreduces(contender, new_host, 2 + math.ceil(20 * share))
        heals = [_heal(contender, new_host) for _ in range(math.ceil(3 * share))]
        found[contender.name] = {"first": [first], "allreduce": later, "heal": heals}
    return found


def encrypt(share: float) -> dict[str, Any]:
    found = _transfers(_open_host, share)
    kills = math.ceil(faults.KILLS * share)
    for contender in CONTENDERS:
        found[contender.name]["lost"] = strikes.strike(contender, [Fault.KILL] * kills)["lost"]
    return found


def flows(share: float) -> dict[str, Any]:
    with network.lan() as lan:
        ends = _host_with_limited_flows(lan), _host_with_limited_flows(lan)
        one_flow = network.copy_rate(*ends, round(2 * GIGABIT / FLOWS_TO_FILL))
    return {"one_flow": one_flow, "transfers": _transfers(_host_with_limited_flows, share)}
