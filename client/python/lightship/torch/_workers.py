"""The DataLoader inside a Loader, which fetches whatever its sampler requests."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from lightship._extension import native


def data_loader(
    fetcher: Dataset[Any], requests: Iterable[Any] | None, workers: int, options: dict[str, Any]
) -> DataLoader[Any]:
    """Iterating yields `fetcher[request]` as it is. `options` are DataLoader's."""
    generator = torch.Generator()  # Or restarting the workers would use torch's global one.
    generator.seed()
    start = partial(_start_worker, os.getpid(), options.get("worker_init_fn"))
    return DataLoader(
        fetcher,
        batch_size=None,
        sampler=requests,
        num_workers=workers,
        collate_fn=_unchanged,
        generator=generator,
        **{**options, "worker_init_fn": start, "persistent_workers": workers > 0},
    )


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(trainer: int, then: Callable[[int], None] | None, worker: int) -> None:
    """Has a worker ignore any SIGTERM that is not from its trainer, and then calls `then`.

    A scheduler signals every process, and a draining trainer still needs its workers.
    """
    native.heed_sigterm_only_from(trainer)
    if then is not None:
        then(worker)
