"""Starts collectives. ProcessGroup and lightship.torch's ManagedProcessGroup both wrap this."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from lightship import _mailbox, _options
from lightship._arrays import Loan
from lightship._errors import LightshipError, UsageError
from lightship._extension import native
from lightship._session import SessionOwner
from lightship._work import Work


class Submitted(NamedTuple):
    """A collective that was started or refused."""

    work: Work
    running: native.Work | None = None  # None if it was refused.
    in_place: bool = False  # The result needs no copying back.

    def precede(self, stream: int) -> bool:
        """Has later work on a CUDA stream wait for the result. False if only the host can."""
        return self.running is not None and self.in_place and self.running.precede(stream)

    def when_done(self, callback: Callable[[], None]) -> None:
        """Calls `callback` now if it is over, and otherwise later, from the mailbox's thread."""
        _mailbox.when_done(self.running, callback)


class Group:
    """One of a Manager's two sets of ranks, "lane" or "replica". It keeps the Manager alive."""

    def __init__(self, manager: SessionOwner, name: str) -> None:
        self._manager = manager
        self.session = manager.__lightship_session__()
        self.name = name

    @property
    def rank(self) -> int:
        return self.session.native.shape(self.name)[0]

    @property
    def size(self) -> int:
        return self.session.native.shape(self.name)[1]

    @property
    def in_step(self) -> bool:
        return self.session.native.attempt() != 0

    def submit(
        self,
        kind: str,
        *arrays: object,
        op: str = "sum",
        weight: float | None = None,
        root: int = 0,
        launches: bool = False,
        quantized: bool = False,
    ) -> Submitted:
        """Starts the collective that ProcessGroup's method of the name `kind` describes.

        The first array is the output and the last is the input. A bad argument raises nothing
        here: it vetoes the step, and the Work holds the error. With `launches`, this thread puts
        it on the GPU, and may have to wait for NCCL's set-up. A `quantized` allreduce sends 8 bits
        for each value.
        """
        staged = self.session.staged
        self.session.native.attempt()  # Raises in a forked child, where no Work could complete.
        try:
            session = self.session.for_collective()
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
            running = session.submit(
                self.name, kind, output, input, op, weight, root, launches, quantized
            )
        except LightshipError as error:
            return self._refuse(error)
        if loans and loans[0].staged:
            staged.add(running, loans[0])
        return Submitted(Work(running, staged), running, bool(loans) and not loans[0].staged)

    def _refuse(self, error: LightshipError) -> Submitted:
        """Vetoes the step now, since peers may be waiting and the caller may ignore the Work."""
        reason = f"a collective was refused: {error}"
        if self.in_step:
            self._manager.report_error(reason)
        elif isinstance(error, UsageError):
            _mailbox.log(logging.WARNING, reason)
        return Submitted(Work(None, error=error))
