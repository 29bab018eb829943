"""Finds the stages of a pipeline: sets of ranks that have no parameter in common."""

import hashlib
import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist

from lightship._errors import UsageError
from lightship.torch._model import Model
from lightship.torch._ranks import Ranks
from lightship.torch._shards import local

# In seconds. The ranks may take very different times to build their parts of a model.
_MEETING = 1800.0
_SAMPLE = 64


class Stages(NamedTuple):
    """Stages are numbered by their lowest ranks. Without a pipeline there is one."""

    of_rank: tuple[int, ...]
    # Whether no name of a parameter is in two stages.
    distinct_names: bool = True
    # Whether two stages have the same names and shapes, as ranks with copies of a model would.
    alike: bool = False
    # Whether two have the same values too.
    identical: bool = False

    @property
    def total(self) -> int:
        return max(self.of_rank) + 1


class _Report(NamedTuple):
    stage: list[int]
    data_rank: int
    data_size: int
    shapes: dict[str, tuple[int, ...]]
    values: bytes
    problem: str | None


def survey(
    model: Model,
    stage: frozenset[int],
    data: tuple[int, int],
    place: tuple[int, int],
    problem: str | None,
) -> Stages:
    """Every rank calls this, with the ranks of its `stage`, and all get the same result.

    `data` is its data rank and size, and `place` its rank and the replica's size. If any rank has
    found a `problem` in its own stage, or the stages do not fit together, all raise UsageError.
    """
    if (dist.get_rank(), dist.get_world_size()) != place:
        raise UsageError(
            f"this is rank {place[0]} of {place[1]} in its replica, but rank {dist.get_rank()} of "
            f"{dist.get_world_size()} in torch.distributed; a model that is divided into stages "
            "needs a default process group that is exactly the replica"
        )
    shapes = {name: tuple(parameter.shape) for name, parameter in model.parameters.items()}
    own = _Report(sorted(stage), *data, shapes, _digest(model), problem)
    reports = Ranks(*place, _MEETING).gather(own)
    for rank, report in enumerate(reports):
        _check(rank, report, reports)
    leaders = sorted({report.stage[0] for report in reports})
    stages = [reports[rank] for rank in leaders]
    names = [name for stage in stages for name in stage.shapes]
    pairs = [(a, b) for a, b in itertools.combinations(stages, 2) if a.shapes == b.shapes != {}]
    return Stages(
        tuple(leaders.index(report.stage[0]) for report in reports),
        distinct_names=len(names) == len(set(names)),
        alike=bool(pairs),
        identical=any(a.values == b.values != b"" for a, b in pairs),
    )


def _check(rank: int, report: _Report, reports: list[_Report]) -> None:
    if report.problem:
        raise UsageError(f"on rank {rank}, {report.problem}")
    for other in report.stage:
        if reports[other].stage != report.stage:
            raise UsageError(
                f"rank {rank} has its parameters in common with the ranks {report.stage}, but rank "
                f"{other} with {reports[other].stage}; shard alike on all the ranks of a stage"
            )
    if report.data_size != reports[0].data_size:
        raise UsageError(
            f"the stage of rank 0 has {reports[0].data_size} data-parallel rank(s), and that of "
            f"rank {rank} has {report.data_size}, so they would read different samples; apply "
            "fully_shard alike in every stage, or pass data_parallel="
        )


def _digest(model: Model) -> bytes:
    """A hash of the first elements of each trainable parameter. Empty if there is none."""
    digest = hashlib.sha256()
    for name in model.trainable():
        sample = local(model.parameters[name]).flatten()[:_SAMPLE].to("cpu", torch.float64)
        digest.update(repr(sample.tolist()).encode())
    return digest.digest() if model.trainable() else b""
