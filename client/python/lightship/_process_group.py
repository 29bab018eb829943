"""Collectives over the lane or over the replica."""

import logging
from typing import TYPE_CHECKING

from lightship import _mailbox, _options
from lightship._arrays import Loan
from lightship._errors import LightshipError, UsageError
from lightship._work import Work

if TYPE_CHECKING:
    from lightship._manager import Manager


class ProcessGroup:
    """Collectives over a set of ranks, from `Manager.process_group` or `Manager.replica_group`.

    Every rank makes the same calls in the same order. No call blocks or raises for a bad argument:
    each returns a Work, and one that is refused vetoes the step and raises from `wait`.

    An array is anything on the CPU that offers DLPack or the buffer protocol, with any strides.
    Its elements count in row-major order. Reductions take float16, bfloat16, float32, float64,
    int32, int64, uint8 and bool, and the other collectives any numeric type.

    An array may also be a CUDA tensor, or a contiguous DLPack array on a GPU. The collective comes
    after the work on the current stream, and once it is done any stream may use the result.
    """

    def __init__(self, manager: "Manager", name: str) -> None:
        """Not for users."""
        self._manager = manager
        self._name = name

    @property
    def rank(self) -> int:
        """This rank's index in the group. It may change in `start_step`."""
        return self._manager._session.shape(self._name)[0]

    @property
    def size(self) -> int:
        """The number of ranks. It may change in `start_step`."""
        return self._manager._session.shape(self._name)[1]

    def allreduce(self, array: object, op: str = "sum", weight: float | None = None) -> Work:
        """Reduces `array` in place, by "sum", "avg", "max" or "min".

        "avg" divides the sum by the number of contributors, or by the sum of their weights.
        """
        return self._submit("allreduce", array, op=op, weight=weight)

    def allgather(self, output: object, input: object) -> Work:
        """Fills `output`, which is `size` times as long as `input`, with every rank's in order."""
        return self._submit("allgather", output, input)

    def reduce_scatter(self, output: object, input: object, op: str = "sum") -> Work:
        """Reduces `input`, which is `size` times as long as `output`. Each rank gets its part."""
        return self._submit("reduce_scatter", output, input, op=op)

    def broadcast(self, array: object, root: int = 0) -> Work:
        """Copies the array of rank `root`, which must be a contributor, to all."""
        return self._submit("broadcast", array, root=root)

    def barrier(self) -> Work:
        """Completes once every rank has called it."""
        return self._submit("barrier")

    def _submit(
        self,
        kind: str,
        *arrays: object,
        op: str = "sum",
        weight: float | None = None,
        root: int = 0,
    ) -> Work:
        session, staged = self._manager._session, self._manager._staged
        session.attempt()  # Raises in a forked child, where no Work could complete.
        try:
            loans = [
                Loan(array, writable=index == 0, any_dtype=kind in ("allgather", "broadcast"))
                for index, array in enumerate(arrays)
            ]
            op = _options.reduce_op(op)
            weight = None if weight is None else _options.number("weight", weight)
            root = _options.integer("root", root)
        except LightshipError as error:
            return self._refuse(type(error)(f"{kind}: {error}"))
        output, input = (loans[0].buffer, loans[-1].buffer) if loans else (None, None)
        try:
            running = session.submit(self._name, kind, output, input, op, weight, root)
        except LightshipError as error:
            return self._refuse(error)
        if loans and loans[0].staged:
            staged.add(running, loans[0])
        return Work(running, staged)

    def _refuse(self, error: LightshipError) -> Work:
        """Peers may be waiting in the collective, and the caller may never look at the Work."""
        reason = f"a collective was refused: {error}"
        if self._manager._session.attempt():
            self._manager.report_error(reason)
        elif isinstance(error, UsageError):
            _mailbox.log(logging.WARNING, reason)
        return Work(None, error=error)
