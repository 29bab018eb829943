"""A heal and an audit of 12 GB in 300 tensors, between two replicas."""

import time
from typing import Literal

import torch

import lightship
from gpu import common

TENSORS, ELEMENTS = (300, 10_000_000) if common.REAL else (3, 1000)


def heal(name: str, state: list[torch.Tensor], backend: Literal["auto", "gloo"], seed: int) -> None:
    """The first step heals one replica from the other. The next ones only audit."""
    torch.manual_seed(seed)
    for tensor in state:
        tensor.normal_()
    common.now()
    job = name.replace(" ", "-")
    options: lightship.Options = {"min_replicas": 2, "max_replicas": 2, "audit_every": 1}
    with lightship.Manager(job=job, backend=backend, **options) as manager:
        for index, tensor in enumerate(state):
            manager.register_state(f"tensor{index}", tensor)
        common.meet(job, "ab")
        times = [time.perf_counter()]
        for _ in range(6):
            if not (manager.start_step() and manager.should_commit()):
                raise RuntimeError(manager.last_error)
            times.append(time.perf_counter())
        if common.REPLICA == "a":
            common.report(f"{name}, to the first commit", times[1] - times[0], "s")
            common.report(f"{name}, a step that audits", 1000 * (times[-1] - times[-4]) / 3, "ms")
        common.meet(f"{job}-end", "ab")


def main() -> None:
    state = [torch.empty(ELEMENTS, device=common.DEVICE) for _ in range(TENSORS)]
    own = "ab".index(common.REPLICA)
    heal("equal state", state, "auto", 0)
    heal("by NCCL", state, "auto", own)
    heal("by the data port", state, "gloo", own)


if __name__ == "__main__":
    main()
