"""The versions, and whether PyTorch's own NCCL works between two processes on the one GPU."""

import torch
import torch.distributed as dist

from gpu import common


def main() -> None:
    if common.REAL and common.REPLICA == "a":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        versions = f"PyTorch {torch.__version__}, NCCL {nccl}"
        common.report(f"{torch.cuda.get_device_name()}, {versions}", 1, "GPU")
    common.join_world("world", "ab".index(common.REPLICA), 2)
    total = torch.ones(1, device=common.DEVICE)
    start = common.now()
    dist.all_reduce(total)
    if total.item() != 2:
        raise RuntimeError(f"1 + 1 came to {total.item()}")
    if common.REPLICA == "a":
        common.report("PyTorch's first allreduce, with its set-up", common.now() - start, "s")


if __name__ == "__main__":
    main()
