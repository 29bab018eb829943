"""A Manager's lane as a torch.distributed process group."""

import functools
import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightship import _gpu, _mailbox
from lightship._collectives import Submitted
from lightship._errors import LightshipError, UsageError
from lightship._manager import Manager
from lightship.torch import _private

Tensors = list[torch.Tensor]

_BACKEND = "lightship"
_numbers = itertools.count()


@_private.add_other_names
class ManagedProcessGroup(dist.ProcessGroup):
    """The ranks with this rank's index in every replica, for `dist.all_reduce(t, group=...)`.

    Its size and this rank's place change with the quorum: ask `size()` and `rank()`, and name a
    root by `group_src=`. A peer's failure raises nothing, so hooks run to their end. It leaves the
    tensors unspecified, and refuses the step. It also makes `wait()` false, unless that has only
    ordered the current CUDA stream after the collective, as it does for NCCL within a step.
    """

    def __init__(self, manager: Manager) -> None:
        if not isinstance(manager, Manager):
            raise UsageError(f"manager must be a lightship.Manager, not a {type(manager).__name__}")
        super().__init__(0, 1)  # type: ignore[call-arg, arg-type]  # The stub lacks this form.
        self._lane = manager.process_group.__lightship_group__()
        self._submit = functools.partial(self._lane.submit, launches=True)
        self._name = f"{_BACKEND}-{next(_numbers)}"
        _private.register_group(self, self._name, _BACKEND)

    def getRank(self) -> int:
        return self._lane.rank

    def getSize(self) -> int:
        return self._lane.size

    def getBackendName(self) -> str:
        return _BACKEND

    def getGroupName(self) -> str:
        return self._name

    # These are the forms that torch.distributed calls, and not all the overloads of the base class.

    def allreduce(self, tensors: Any, opts: Any = None) -> dist.Work:  # type: ignore[override]
        tensors = _several(tensors)
        started = [self._submit("allreduce", t, op=_op(opts)) for t in tensors]
        return self._joined(started, tensors)

    def broadcast(self, tensors: Any, opts: Any = 0) -> dist.Work:  # type: ignore[override]
        tensors, root = _several(tensors), getattr(opts, "rootRank", opts)
        started = [self._submit("broadcast", t, root=root) for t in tensors]
        return self._joined(started, tensors)

    def barrier(self, opts: Any = None) -> dist.Work:
        return self._joined([self._submit("barrier")], [])

    def allgather(  # type: ignore[override]
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> dist.Work:
        (parts,), (tensor,) = outputs, inputs
        whole = tensor.new_empty((len(parts), *tensor.shape))

        def hand_out() -> None:
            for part, gathered in zip(parts, whole, strict=True):
                part.detach().copy_(gathered.view(part.shape))

        return self._joined([self._submit("allgather", whole, tensor)], parts, hand_out)

    def reduce_scatter(  # type: ignore[override]
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = None
    ) -> dist.Work:
        wholes = [torch.cat([part.detach().flatten() for part in parts]) for parts in inputs]
        return self.reduce_scatter_single(outputs, wholes, opts)

    def all_gather_single(self, output: Any, input: Any, opts: Any = None) -> dist.Work:
        pairs = zip(_several(output), _several(input), strict=True)
        started = [self._submit("allgather", *pair) for pair in pairs]
        return self._joined(started, _several(output))

    def reduce_scatter_single(self, output: Any, input: Any, opts: Any = None) -> dist.Work:
        pairs = zip(_several(output), _several(input), strict=True)
        started = [self._submit("reduce_scatter", *pair, op=_op(opts)) for pair in pairs]
        return self._joined(started, _several(output))

    def _joined(
        self, started: list[Submitted], result: Tensors, finish: Callable[[], None] | None = None
    ) -> dist.Work:
        return JoinedWork(started, result, finish, in_step=self._lane.in_step)


class JoinedWork(dist.Work):
    """Several collectives as one dist.Work. torch's adapter from a Future would lose errors."""

    def __init__(
        self,
        started: Sequence[Submitted],
        result: Tensors,
        finish: Callable[[], None] | None,
        *,
        in_step: bool,
    ) -> None:
        super().__init__()
        self._started = started
        self._works = [each.work for each in started]
        self._result = result
        self._finish = finish
        self._in_step = in_step
        self._warns = not in_step  # In a step, the refusal is logged.
        self._lock = threading.Lock()

    def is_completed(self) -> bool:
        if not all(work.done() for work in self._works):
            return False
        errors = [work.error for work in self._works if work.error is not None]
        with self._lock:
            if self._finish is not None and not errors:
                self._finish()
                for tensor in self._result[:1]:
                    _gpu.finish(tensor)
            if self._warns and errors:
                _mailbox.log(logging.WARNING, f"a collective between steps failed: {errors[0]}")
            self._finish, self._warns = None, False
        return True

    def is_success(self) -> bool:
        return all(work.error is None for work in self._works)

    def wait(self, timeout: timedelta | None = None) -> bool:
        # To torch, a timeout of zero means none.
        if self._in_step and not timeout and self._order_stream():
            return True
        succeeded = [work.wait(timeout or None) for work in self._works]
        return self.is_completed() and all(succeeded)

    def _order_stream(self) -> bool:
        """Has the current stream wait in place of the host. The step's vote covers any failure."""
        stream = _gpu.own_stream()
        if stream is None or not all(each.precede(stream) for each in self._started):
            return False
        with self._lock:
            if self._finish is not None:
                self._finish()
            self._finish = None
        return True

    def result(self) -> Tensors:
        return self._result

    def get_future(self) -> torch.futures.Future[Tensors]:
        future: torch.futures.Future[Any] = torch.futures.Future()

        def resolve() -> None:
            if running := next((each for each in self._started if not each.work.done()), None):
                return running.when_done(resolve)
            try:
                self.wait()
            except LightshipError as error:
                return future.set_exception(error)
            return future.set_result(self._result)

        resolve()
        return future


def _several(tensors: Any) -> Tensors:
    return [tensors] if torch.is_tensor(tensors) else list(tensors)


def _op(opts: Any) -> str:
    """Names the reduction in options or a ReduceOp. The lane refuses one that it lacks."""
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    return str(getattr(op, "op", op).name)
