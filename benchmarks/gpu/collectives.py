"""An allreduce between two replicas: through ManagedProcessGroup, and by PyTorch's own group."""

from functools import partial

import torch
import torch.distributed as dist

import lightship
from gpu import common
from lightship.torch import ManagedProcessGroup


def main() -> None:
    common.join_world("world", "ab".index(common.REPLICA), 2)
    with lightship.Manager(min_replicas=2, max_replicas=2) as manager:
        groups = {"PyTorch": dist.group.WORLD, "Lightship": ManagedProcessGroup(manager)}
        for size in (4, 1 << 16, 1 << 20, 1 << 24, 1 << 28) if common.REAL else (4, 1 << 16):
            tensor = torch.zeros(size // 4, device=common.DEVICE)
            manager.start_step()
            for name, group in groups.items():
                reduce = partial(dist.all_reduce, tensor, group=group)
                took = common.median_ms(reduce, 20 if size < 1 << 24 else 3, warm_up=2)
                if common.REPLICA == "a":
                    common.report(f"{name}, {size:,} bytes", took, "ms")
            if not manager.should_commit():
                raise RuntimeError(manager.last_error)
        common.meet("end", "ab")


if __name__ == "__main__":
    main()
