"""A heal and an audit of 12 GB in 300 tensors, between two replicas."""

import time
from typing import Literal

import torch

import lightship
from gpu import common

TENSORS, ELEMENTS = (300, 10_000_000) if common.REAL else (3, 1000)


def heal(name: str, state: list[torch.Tensor], backend: Literal["auto", "gloo"], seed: int) -> None:
    """Replica b joins a, which is stepping with no compute. Then each step audits."""
    torch.manual_seed(seed)
    for tensor in state:
        tensor.normal_()
    common.now()
    job = name.replace(" ", "-")
    with lightship.Manager(job=job, backend=backend, min_replicas=1, audit_every=1) as manager:

        def step() -> None:
            if not (manager.start_step() and manager.should_commit()):
                raise RuntimeError(manager.last_error)

        for index, tensor in enumerate(state):
            manager.register_state(f"tensor{index}", tensor)
        if common.REPLICA == "a":
            step()
        common.meet(job, "ab")
        start = time.perf_counter()
        while manager.start_step() and manager.num_participants < 2:
            time.sleep(0.002)
            manager.should_commit()
        healed = time.perf_counter() - start
        manager.should_commit()
        audit = common.median_ms(step, 1, warm_up=0)
        if common.REPLICA == "a":
            common.report(f"{name}, the heal", healed, "s")
            common.report(f"{name}, a step that audits", audit, "ms")
        common.meet(f"{job}-end", "ab")


def main() -> None:
    state = [torch.empty(ELEMENTS, device=common.DEVICE) for _ in range(TENSORS)]
    own = "ab".index(common.REPLICA)
    heal("equal state", state, "auto", 0)
    heal("by NCCL", state, "auto", own)
    heal("by the data port", state, "gloo", own)


if __name__ == "__main__":
    main()
