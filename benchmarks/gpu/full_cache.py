"""The first commit of two replicas, one of whose caches has taken all the GPU's free memory."""

import contextlib
import time

import torch

from gpu import common
from lightship.torch import Replica


def fill_the_cache() -> None:
    held, size = [], 1 << 32
    while common.REAL and size >= 1 << 21:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        size //= 2


def main() -> None:
    model = common.Transformer(512, 4)
    optimizer, batch = model.optimizer(), common.tokens(4, 256)
    common.stock_step(model, optimizer, batch)
    with Replica(model, optimizer, min_replicas=2, max_replicas=2) as replica:
        common.meet("warm", "ab")
        if common.REPLICA == "a":
            fill_the_cache()
        common.meet("full", "ab")
        start, attempts = time.perf_counter(), 1
        while not common.replica_step(replica, model, optimizer, batch):
            attempts += 1
        if common.REPLICA == "a":
            common.report("to the first commit", time.perf_counter() - start, "s")
            common.report("passes", attempts, "")
        replica.finish()


if __name__ == "__main__":
    main()
