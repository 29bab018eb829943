"""Checks that ranks which should hold copies of a parameter do. The audit never compares ranks."""

import array
import json
import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from lightship._errors import UsageError
from lightship._manager import Manager
from lightship._process_group import ProcessGroup
from lightship.torch._layout import Layout
from lightship.torch._shards import local, region

_SAMPLE = 16
# Kernels that add in no fixed order make copies differ a little, and a wrong layout does by far.
_TOLERANCE = 0.1
# A gradient that is zero but for rounding is measured against this share of the largest instead.
_FLOOR = 0.05
_EVERY = 128

_REMEDIES = {
    "values": "seed torch alike on them before the model is built. If the ranks are meant to hold "
    "different parts, make it a DTensor",
    "gradient": "give them the same samples and the same seed, by replica.data_rank. If they are "
    "meant to see different tokens, its gradient must be summed: by SequenceParallel, by "
    "fully_shard, or by DistributedDataParallel with its last backward pass outside no_sync()",
}


def check_copies(layout: Layout, manager: Manager) -> None:
    """Every rank calls it before a commit. In some steps it compares, and all raise or none."""
    step = manager.step
    due = step % _EVERY == 0 or step & (step - 1) == 0
    if not due or not manager.contributing or layout.only_fully_sharded:
        return
    stage = layout.stages.of_rank[manager.rank]
    samples: dict[str, dict[str, list[float]]] = {kind: {} for kind in _REMEDIES}
    for name in layout.model.trainable():
        parameter = layout.model.parameters[name]
        if _has_copies(parameter, layout.stages.of_rank.count(stage)):
            key = json.dumps([name, stage, region(parameter)])
            samples["values"][key] = _sample(parameter)
            samples["gradient"][key] = _sample(parameter.grad)
    gathered = _gather(manager.replica_group, samples)
    for kind, remedy in _REMEDIES.items():
        if found := _difference([each[kind] for each in gathered]):
            key, first, second = found
            raise UsageError(
                f"ranks {first} and {second} of this replica hold copies of parameter "
                f"{json.loads(key)[0]!r}, but differ in its {kind}, so they would drift apart; "
                + remedy
            )


def _has_copies(parameter: torch.Tensor, ranks: int) -> bool:
    if not isinstance(parameter, DTensor):
        return ranks > 1
    dims = zip(parameter.placements, parameter.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in dims if not placement.is_replicate()) < ranks


def _sample(tensor: torch.Tensor | None) -> list[float]:
    """Sums of runs of elements. Single elements would miss the few rows that an embedding uses."""
    if tensor is None or tensor.layout != torch.strided:
        return [0.0] * _SAMPLE
    elements = local(tensor).flatten()
    wide = torch.promote_types(elements.dtype, torch.float32)
    runs = elements.tensor_split(_SAMPLE)
    sums: list[float] = torch.stack([run.sum(dtype=wide) for run in runs]).tolist()
    return sums


def _difference(ranks: list[dict[str, list[float]]]) -> tuple[str, int, int] | None:
    """The first key for which two ranks have different samples, and those ranks."""
    sizes = (math.hypot(*sample) for samples in ranks for sample in samples.values())
    floor = _FLOOR * max(filter(math.isfinite, sizes), default=0)
    firsts: dict[str, int] = {}
    for rank, samples in enumerate(ranks):
        for key, sample in samples.items():
            first = firsts.setdefault(key, rank)
            if math.dist(sample, ranks[first][key]) > _TOLERANCE * max(math.hypot(*sample), floor):
                return key, first, rank
    return None


def _gather(group: ProcessGroup, value: object) -> list[Any]:
    """Every rank's value. None at all if the collective fails, which also vetoes the step."""
    text = json.dumps(value).encode()
    longest = array.array("q", [len(text)])
    if not group.allreduce(longest, "max").wait():
        return []
    size = longest[0]
    texts = bytearray(size * group.size)
    if not group.allgather(texts, bytearray(text.ljust(size))).wait():
        return []
    return [json.loads(texts[start : start + size]) for start in range(0, len(texts), size)]
