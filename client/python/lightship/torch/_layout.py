"""How the ranks of a replica divide the model and the data between them."""

import logging
import math
from collections.abc import Iterable

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightship import _mailbox
from lightship._errors import UsageError
from lightship._manager import Manager
from lightship.torch import _private, _spans, _stages
from lightship.torch._model import Model
from lightship.torch._seeds import Seeds
from lightship.torch._shards import is_first_copy
from lightship.torch._spans import Group, Span
from lightship.torch._stages import Stages

DataParallel = DeviceMesh | dist.ProcessGroup | None


class Layout:
    """Reads a replica's parallelism from the placements and the wrappers of its model.

    Around each rank there are four sets of ranks, each inside the next:

    - The data group. Its ranks read different slices of a batch.
    - The loss group. Its ranks have different tokens in their losses, and PyTorch sums their
      gradients. Only context parallelism makes it larger than the data group.
    - The stage, which holds one set of parameters. Tensor parallelism makes it larger than the
      loss group, and then several ranks compute the same loss.
    - The replica, which is larger than the stage in a pipeline.
    """

    def __init__(self, model: Model, data_parallel: DataParallel) -> None:
        self.model = model
        self._given = _given_group(data_parallel)
        self._spans_for = model.parameters
        self._spans = _spans.of_parameters(model)
        self._me = _spans.own_rank()
        self._unconfirmed = False  # There seem to be stages, which the first commit must confirm.
        self._checked: tuple[dict[str, Span], list[str]] | None = None

    def attach(self, manager: Manager) -> None:
        """Called once on every rank, after connecting. Raises if the layout cannot be trained."""
        self._replica, self._ranks = manager.replica, manager.ranks_per_replica
        # What reaches beyond the replica is refused, unless it is frozen.
        spans = [span for span in self._spans.values() if len(span.ranks) <= self._ranks]
        # Experts have a smaller group in fully_shard than the other parameters.
        reducers = max((span.reducers for span in spans), key=len, default=())
        self._loss_group = reducers or self._given or self._replicating_ranks()
        self._data_group = self._given or self._loss_group
        self._stage = max([frozenset(self._loss_group), *(span.ranks for span in spans)], key=len)
        # How many ranks of a stage compute the same loss.
        self.loss_copies = len(self._stage) // len(self._loss_group)
        self.data_rank, self.data_size = self._data_group.index(self._me), len(self._data_group)
        if self._given is None and self.data_size == self._ranks:
            self.data_rank = manager.rank  # Whatever order the mesh has them in.
        self.stages = Stages((0,) * self._ranks)
        if len(self._stage) < self._ranks:
            self._find_stages(manager.rank)
        self._check_parameters()
        stage = self.stages.of_rank[manager.rank]
        context = sorted(self._loss_group).index(min(self._data_group))
        self._seeds = Seeds(
            self.model,
            batch=self.data_rank,
            forward=(stage, context),
            update=self._update_stream(manager.rank, stage),
            pipelined=self.pipelined,
        )

    def close(self) -> None:
        self._seeds.close()

    @property
    def pipelined(self) -> bool:
        return self.stages.total > 1

    @property
    def only_fully_sharded(self) -> bool:
        """Whether there is no other parallelism. All the ranks have the same answer."""
        if self._ranks == 1:
            return True
        plain = self.pipelined or self.loss_copies > 1 or self.model.ddp_groups
        return not plain and all(self.spans[name].reducers for name in self.model.trainable())

    @property
    def spans(self) -> dict[str, Span]:
        if self._spans_for is not self.model.parameters:
            self._spans = _spans.of_parameters(self.model)
            self._spans_for = self.model.parameters
        return self._spans

    def counts(self, name: str) -> bool:
        """True on just one of the ranks that hold the same elements of a parameter."""
        parameter = self.model.parameters[name]
        return min(self._stage) in self.spans[name].holders and is_first_copy(parameter)

    def seed_batch(self, seed: int, index: int) -> None:
        """Seeds torch for the forward and backward pass of the job's batch `index`."""
        self._seeds.for_batch(seed, index)

    def seed_update(self, seed: int, step: int) -> None:
        """Seeds torch for an update, alike on all replicas."""
        self._seeds.for_update(seed, step)

    def check(self) -> None:
        """Before each commit, since a step may unfreeze or add a parameter."""
        self._check_parameters()
        if self._unconfirmed:
            self._confirm_stages()

    def _trained(self) -> Iterable[str]:
        """A stage in which all is frozen is still laid out like the others."""
        return self.model.trainable() or self.model.parameters

    def _replicating_ranks(self) -> Group:
        """With no wrapper, a mesh is data-parallel only if it has matrices and divides none."""
        trained = {name: self.model.parameters[name] for name in self._trained()}
        whole = all(isinstance(p, DTensor) for p in trained.values()) and not any(
            map(_spans.shard_lines, self.model.parameters.values())
        )
        matrices = [name for name, parameter in trained.items() if parameter.ndim > 1]
        return self._spans[matrices[0]].holders if whole and matrices else (self._me,)

    def _find_stages(self, rank: int) -> None:
        if not dist.is_initialized():
            raise self._copies_error()
        data, place = (self.data_rank, self.data_size), (rank, self._ranks)
        self.stages = _stages.survey(self.model, self._stage, data, place, self._problem())
        self._unconfirmed = True
        # Any other model has until the first commit to get its PipelineStage.
        if self.stages.identical and self.model.mesh is None:
            self._confirm_stages()

    def _confirm_stages(self) -> None:
        """What seem to be stages may be ranks that nothing reduces between, by an oversight."""
        stages, length = self.stages, _private.pipeline_length(self.model.modules.values())
        if length not in (None, stages.total):
            raise UsageError(
                f"the pipeline is {length} rank(s) long, but this replica has {stages.total} sets "
                "of ranks with no parameter in common, so copies of a stage would drift apart; in "
                "every stage, apply fully_shard or tensor parallelism over all of its ranks"
            )
        if length is None and stages.alike:
            if stages.identical or (self.model.mesh is None and self._given is None):
                raise self._copies_error()
            if self._given is None:
                _mailbox.log(
                    logging.WARNING,
                    f"{self._replica}: sets of ranks that have parameters of the same names and "
                    "shapes are taken for the stages of a pipeline. If they are meant to be "
                    "copies, apply fully_shard over all of them; if not, pass data_parallel= to "
                    "end this warning",
                )
        self._unconfirmed = False

    def _check_parameters(self) -> None:
        now = self.spans, self.model.trainable()
        if self._checked == now:
            return
        if problem := self._problem():
            raise UsageError(problem)
        self._checked = now

    def _problem(self) -> str | None:
        for name in self.model.trainable():
            ranks = self.spans[name].ranks
            if len(ranks) > self._ranks:
                return (
                    f"this replica has {self._ranks} rank(s), but parameter {name!r} is sharded "
                    f"over {len(ranks)}, by a mesh or by DistributedDataParallel, and those ranks "
                    "could not fail apart; make them one replica, or pass the plain module"
                )
            if not ranks.issuperset(self._loss_group):
                return (
                    f"the ranks {list(self._loss_group)} compute on different data, but parameter "
                    f"{name!r} is sharded over {len(ranks)}, the ranks {sorted(ranks)}, so they "
                    "would drift apart; apply fully_shard to the root module, or make each rank's "
                    "own experts the shards of a DTensor"
                )
            if not ranks <= self._stage:
                return (
                    f"parameter {name!r} is on the ranks {sorted(ranks)}, and others are on "
                    f"{sorted(self._stage)}; apply fully_shard to the root module, so that some "
                    "parameter spans both"
                )
        if not set(self._data_group) <= set(self._loss_group):
            return (
                f"data_parallel has the ranks {list(self._data_group)}, but gradients are summed "
                f"over the ranks {list(self._loss_group)}; pass the mesh that fully_shard or "
                "DistributedDataParallel has, or a part of it"
            )
        return None

    def _copies_error(self) -> UsageError:
        name = next(iter(self._trained()), "")
        return UsageError(
            f"this replica has {self._ranks} rank(s), but parameter {name!r} is sharded over "
            f"{len(self._stage)}, so the ranks would drift apart; apply fully_shard to the root "
            "module over all of the replica's ranks, or run each rank as its own replica. If the "
            "ranks are a pipeline, make each PipelineStage first, or pass data_parallel="
        )

    def _update_stream(self, rank: int, stage: int) -> tuple[int, ...]:
        """Equal on ranks that have any element in common, whose updates must not differ."""
        parameters = [self.model.parameters[name] for name in self._trained()]
        kinds = {
            (p.device_mesh, p.placements) if isinstance(p, DTensor) else 0: p for p in parameters
        }
        lines = [_spans.shard_lines(parameter) for parameter in kinds.values()]
        if all(math.prod(map(len, each)) == len(self._stage) for each in lines):
            return (rank,)
        position = 0
        for line in sorted(set.intersection(*lines), key=lambda line: line[-1] - line[0]):
            position = position * len(line) + line.index(self._me)
        return (position, stage) if stage else (position,)


def _given_group(data_parallel: object) -> Group | None:
    if data_parallel is None:
        return None
    if not isinstance(data_parallel, DeviceMesh | dist.ProcessGroup):
        raise UsageError(
            f"data_parallel is a {type(data_parallel).__name__}; it must be a DeviceMesh or a "
            'ProcessGroup with this rank in it, such as mesh["dp"]'
        )
    try:
        group = _spans.members(data_parallel)
    except (KeyError, ValueError):
        group = ()  # torch.distributed does not know its ranks, as with a ManagedProcessGroup.
    if _spans.own_rank() not in group:
        raise UsageError(
            f"data_parallel has the ranks {list(group)}, and this is rank {_spans.own_rank()}; "
            "give each rank its own data-parallel group inside the replica"
        )
    return group
