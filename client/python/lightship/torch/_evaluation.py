"""Shares a validation set between the replicas of the last commit, and adds up their results.

The set has one part for each contributor, and the parts are added in order. After a death there is
no group until the next step, so a replica that does not hear from the others computes their parts
itself. Its numbers can then differ a little from theirs, as with other hardware or buffers of its
own. So all replicas return the totals that have reached the lighthouse first.
"""

import array
import contextlib
import json
import logging
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from lightship import _mailbox
from lightship._errors import LightshipError, UsageError
from lightship._manager import Manager
from lightship.torch import _random
from lightship.torch._batches import Settings
from lightship.torch._buffers import Buffers
from lightship.torch._model import Model
from lightship.torch._ranks import Ranks
from lightship.torch._steps import Steps
from lightship.torch._validation_set import ValidationSet

Sums = dict[str, torch.Tensor]  # Each is int64 or float64.
Measure = Callable[[Any], Mapping[str, Any] | None]

# A replica that takes longer than this over one batch counts as hung, and can be dropped.
_BATCH_SECONDS = 600.0
# A rank waits for its first sibling while that waits for the slowest replica.
_SIBLING_SECONDS = 24 * 3600.0
_LARGEST_SUMS = 64 << 20


class Evaluator:
    def __init__(self, manager: Manager, steps: Steps, model: Model) -> None:
        self._manager = manager
        self._steps = steps
        self._model = model
        # Both are made for the first evaluation.
        self._buffers: Buffers | None = None
        self._ranks: Ranks | None = None
        self._latest = -1, 0  # A step, and how many shared evaluations have followed it.

    def run(
        self, dataset: Any, measure: Measure, batch_size: int, options: dict[str, Any]
    ) -> dict[str, Any]:
        steps, manager = self._steps, self._manager
        if steps.position.in_step:
            raise UsageError(
                "evaluate() was called inside a step; call it after a true commit() and the "
                "update, or when the steps are over"
            )
        settings = Settings.checked(batch_size, steps.data_size, options)
        data = ValidationSet(dataset, settings, steps.data_rank, steps.data_size, steps.seed or 0)
        # Before the first step, and after a refusal or a drain, a replica is on its own.
        shared = steps.after_commit and steps.position.outcome in (None, "finished")
        parts = manager.num_participants if shared else 1
        lane = manager.process_group
        mine = lane.rank if shared else 0  # The contributors come first.
        shared = shared and lane.size > 1
        with self._evaluating(shared) as ranks:
            done = {mine: self._part(ranks, data, measure, mine, parts)} if mine < parts else {}
            if shared:
                done |= self._exchange(ranks, f"{data} after step {manager.step}", done, parts)
            totals: Sums = {}
            for part in range(parts):
                sums = done[part] if part in done else self._part(ranks, data, measure, part, parts)
                _add(totals, sums)
            if shared:
                totals = self._agreed(ranks, f"{data}", totals)
        return {name: sum.item() if sum.ndim == 0 else sum for name, sum in totals.items()}

    @contextlib.contextmanager
    def _evaluating(self, shared: bool) -> Iterator[Ranks]:
        """Gives the model eval mode and the primary's buffers, and then puts all back as it was."""
        model, position = self._model, self._steps.position
        if self._buffers is None:
            self._buffers = Buffers(model)
        with contextlib.ExitStack() as undo:
            undo.callback(_random.remember())
            undo.callback(model.reshard)
            for module in model.module.modules():
                undo.callback(setattr, module, "training", module.training)
            model.module.eval()
            if shared:
                undo.callback(self._buffers.restore, self._buffers.copy())
                with contextlib.suppress(LightshipError):  # As in `_gather`.
                    self._buffers.broadcast(self._manager.process_group)
            undo.enter_context(torch.no_grad())
            ranks, self._ranks = self._ranks, None
            ranks = ranks or Ranks(position.rank, position.ranks_per_replica, _SIBLING_SECONDS)
            try:
                yield ranks
            except BaseException:
                ranks.hang_up()
                raise
            self._ranks = ranks

    def _part(
        self, ranks: Ranks, data: ValidationSet, measure: Measure, part: int, parts: int
    ) -> Sums:
        """The sums over one part and all of the replica's ranks, the same on each of those."""
        steps, sums = self._steps, Sums()
        batches, turn = data.batches(part, parts), 0
        while True:
            with self._manager.extend_deadline(_BATCH_SECONDS):
                batch = next(batches, None)
                # A sharded model needs all its ranks in each pass, so one that has run out of
                # samples computes a batch that does not count.
                if not any(ranks.gather(batch is not None)):
                    break
                (given,) = batch or data.stand_in()
                key = steps.position.step, turn * parts + part, steps.data_rank
                _random.seed_torch(steps.seed or 0, "evaluate", *key)
                result = _as_sums(measure(given))
                _add(sums, result if batch else {})
                turn += 1
        # Of the ranks that saw the same data, the last to give a name counts. In a pipeline that is
        # the stage with the loss.
        by_data_rank: dict[int, Sums] = {}
        for data_rank, theirs in ranks.gather((steps.data_rank, _encoded(sums))):
            by_data_rank.setdefault(data_rank, {}).update(_decoded(theirs))
        total: Sums = {}
        for _, each in sorted(by_data_rank.items()):
            _add(total, each)
        return total

    def _exchange(
        self, ranks: Ranks, what: str, done: dict[int, Sums], parts: int
    ) -> dict[int, Sums]:
        """All the parts, or none. The first rank asks for its replica, so that the ranks agree."""
        message = json.dumps([what, [_encoded(sums) for sums in done.values()]]).encode()
        if len(message) > _LARGEST_SUMS:
            raise UsageError(f"the sums take over {_LARGEST_SUMS} bytes; return smaller tensors")
        messages = ranks.gather(self._gather(message) if ranks.rank == 0 else None)[0]
        if messages is None:
            _mailbox.log(
                logging.WARNING,
                f"{self._manager.replica}: a replica has failed or has not called evaluate(), so "
                "this one evaluates the others' parts too",
            )
            return {}
        # A member that does not contribute only listens.
        heard = [json.loads(each) for each in messages[:parts]]
        if other := next((theirs for theirs, _ in heard if theirs != what), None):
            raise UsageError(
                f"this replica evaluates {what}, and another {other}; call evaluate() with the "
                "same arguments on all"
            )
        return {part: _decoded(sums) for part, (_, (sums,)) in enumerate(heard)}

    def _agreed(self, ranks: Ranks, what: str, totals: Sums) -> Sums:
        """The totals that all replicas return. The first rank asks for its replica."""
        step, count = self._latest
        self._latest = self._manager.step, count + 1 if step == self._manager.step else 0
        topic = zlib.crc32(json.dumps([what, sorted(totals), self._latest]).encode())
        session, chosen = self._manager.__lightship_session__(), ""
        with self._manager.extend_deadline(_BATCH_SECONDS):
            if ranks.rank == 0:
                with session.blocking():
                    chosen = session.native.agree(topic, json.dumps(_encoded(totals)))
            return _decoded(json.loads(ranks.gather(chosen)[0]))

    def _gather(self, message: bytes) -> list[bytes] | None:
        lane, longest = self._manager.process_group, array.array("q", [len(message)])
        # A rank that has left the job gets errors here. Its next step, if any, reports why.
        with contextlib.suppress(LightshipError):
            if lane.allreduce(longest, "max").wait():
                size = longest[0]
                gathered = bytearray(size * lane.size)
                if lane.allgather(gathered, bytearray(message.ljust(size))).wait():
                    lane.barrier().wait()  # Nobody may leave yet, as in `Buffers.broadcast`.
                    return [bytes(gathered[at : at + size]) for at in range(0, len(gathered), size)]
        return None


def _as_sums(result: object) -> Sums:
    if result is None:
        return {}
    if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
        raise UsageError(
            f"evaluate's function returned a {type(result).__name__}; return a dict of sums by "
            'name, such as {"loss": summed_loss, "samples": len(batch)}'
        )
    sums = {}
    for name, value in result.items():
        try:
            if isinstance(value, DTensor):
                value = value.full_tensor()
            tensor = torch.as_tensor(value)
            if tensor.is_complex():
                raise TypeError
            kind = torch.float64 if tensor.is_floating_point() else torch.int64
            sums[name] = torch.as_tensor(value, dtype=kind).clone()
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(
                f"evaluate's function returned a {type(value).__name__} as {name!r}; return real "
                "numbers or tensors, which can be added up"
            ) from None
    return sums


def _add(totals: Sums, more: Sums) -> None:
    for name, value in more.items():
        if name in totals and totals[name].shape != value.shape:
            raise UsageError(
                f"evaluate's function returned {name!r} with the shapes {tuple(value.shape)} and "
                f"{tuple(totals[name].shape)}; sum it over the batch's samples"
            )
        totals[name] = totals[name] + value if name in totals else value


def _encoded(sums: Sums) -> dict[str, Any]:
    """JSON holds every float64 exactly."""
    return {name: [sum.is_floating_point(), sum.tolist()] for name, sum in sums.items()}


def _decoded(encoded: dict[str, Any]) -> Sums:
    return {
        name: torch.tensor(values, dtype=torch.float64 if floats else torch.int64, device="cpu")
        for name, (floats, values) in encoded.items()
    }
