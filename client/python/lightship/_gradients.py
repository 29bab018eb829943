"""Wraps the C++ GradientSync and norms for gradients whose memory changes from step to step."""

import contextlib
import logging
import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lightship import _gpu, _mailbox, _options
from lightship._arrays import Loan
from lightship._collectives import Group
from lightship._errors import LightshipError, UsageError
from lightship._extension import native
from lightship._session import SessionOwner

WIRES = ("widen", "native", "compress", "int8", "int4")


class Gradient(NamedTuple):
    name: str
    numel: int  # The number of elements on this rank.
    dtype: str  # "float16", "bfloat16", "float32" or "float64".
    gpu: int | None = None  # The GPU's index, for a CUDA tensor.


class GradientSync:
    """Reduces once per step and commits. After a peer's failure it reduces again by itself.

    lightship/gradient_sync.h states the rules. `ready` and `unused` may be called from any thread.
    A mistake vetoes the step, and `commit` raises it. No array is held beyond `commit`.
    """

    def __init__(
        self,
        manager: SessionOwner,
        *,
        op: str = "avg",
        predivide: float = 1.0,
        bucket_bytes: int = 25 << 20,
        wire: str = "widen",
    ) -> None:
        factor = _options.number("predivide", predivide)
        if not 0 < factor < math.inf:
            raise UsageError(f"predivide is {predivide!r}; it must be finite and positive")
        if _options.integer("bucket_bytes", bucket_bytes, bits=64) <= 0:
            raise UsageError(f"bucket_bytes is {bucket_bytes}; it must be positive")
        self._manager = manager
        self._session = manager.__lightship_session__()
        wire = _options.word("wire", wire, *WIRES)
        self._native = native.GradientSync(
            self._session.native,
            _options.word("op", op, "avg", "sum"),
            factor,
            bucket_bytes,
            wire,
        )
        self._gradients: dict[str, Gradient] = {}
        self._widens_unsaid = wire == "widen"
        self._lock = threading.Lock()
        self._attempt = _Attempt(0)
        self._received: dict[str, Any] = {}

    def close(self) -> None:
        """Frees the buckets, and lets the Manager's `should_commit` be used again."""
        self._native.close()

    def set_gradients(self, gradients: Iterable[Gradient]) -> None:
        """Replaces the list, before the step's first `ready`. Cheap if it has not changed.

        Give them in the order in which they become ready, the same on every replica. A sum kept
        from a refused attempt survives if its gradient's name, size and dtype are unchanged.
        """
        wanted = list(gradients)
        if wanted != list(self._gradients.values()):
            self._native.replace(wanted)
            self._gradients = {gradient.name: gradient for gradient in wanted}
        if self._widens_unsaid and any(g.gpu is not None and "16" in g.dtype for g in wanted):
            self._widens_unsaid = False
            advice = 'wire="native" would halve their bytes, and round their sum more'
            _mailbox.log(logging.INFO, f"16-bit gradients travel as float32; {advice}")

    def batches(self) -> list[int]:
        """The batches to compute now: the replica's share, less those that have been kept."""
        return self._native.batches()

    def ready(self, name: str, array: object) -> None:
        """Says that `array` is this gradient, and stays untouched until `commit` returns."""
        current = self._current()
        try:
            # Views of one tensor share their count of writes. Counting this one now would make
            # those that are ready already look changed.
            loan = Loan(array, writable=True, written_later=True)
        except LightshipError as error:
            self._veto(current, UsageError(f"gradient {name!r}: {error}"))
            return
        current.loans.setdefault(name, loan)
        self._native.mark(name, current.loans[name].buffer, True)

    def unused(self, name: str) -> None:
        """Says that no batch produced this gradient here, so that later buckets need not wait."""
        current = self._current()
        if name not in self._gradients:
            self._veto(current, UsageError(f"there is no gradient {name!r}"))
            return
        _, count, dtype, gpu = self._gradients[name]
        if gpu is None:
            spare = _ResultBuffer(native.Buffer.empty(count, dtype))
        else:
            tensor = _gpu.empty(count, dtype, gpu)
            spare = _ResultBuffer(Loan(tensor, writable=True).buffer, tensor)
        self._native.mark(name, current.spare.setdefault(name, spare).buffer, False)

    def add_weight(self, weight: object) -> None:
        """Adds to this replica's weight, such as a count of tokens."""
        self._native.add_weight(_options.number("weight", weight))

    def commit(self, arrays: Mapping[str, object] | None = None) -> bool:
        """Reduces the gradients and votes. Call it in place of `should_commit`.

        `arrays` has the gradients that were not declared ready; those that were are skipped. Any
        that is in neither, or is None, is unused. True: the arrays hold the result, and
        `take_received` has the rest. False: they have been zeroed. On a GPU, the result is there
        for later work on the current stream.
        """
        current = self._current()
        if not current.number:
            return self._native.commit()  # Raises, saying why there is no step.
        self._received = {}
        for name in self._gradients:
            if name in current.loans or name in current.spare:
                continue
            if (array := (arrays or {}).get(name)) is None:
                self.unused(name)
            else:
                self.ready(name, array)
        try:
            committed = self._decide(current)
        finally:
            self._attempt = _Attempt(0)
            for loan in current.loans.values():
                loan.write_back()
        if committed:
            spare = current.spare.items()
            self._received = {name: memory.array() for name, memory in spare if self.used(name)}
        return committed

    def used(self, name: str) -> bool:
        """After a commit: whether any replica produced this gradient."""
        return self._native.used(name)

    def take_received(self) -> dict[str, Any]:
        """After a commit: the results for gradients that were unused here but not everywhere.

        Each is flat, and the caller's to keep: `torch.from_dlpack(flat).view(shape)`.
        """
        received, self._received = self._received, {}
        return received

    def _decide(self, current: "_Attempt") -> bool:
        if self._session.vote is not None:
            return self._session.take_verdict()
        with self._session.blocking():
            if current.mistake is None:
                return self._native.commit(_gpu.own_stream())
            self._session.native.should_commit()
            raise current.mistake

    def _current(self) -> "_Attempt":
        """Returns this attempt's record. It checks, since a step can end without `commit`."""
        attempt = self._session.native.attempt()
        with self._lock:
            if self._attempt.number != attempt:
                self._attempt = _Attempt(attempt)
            return self._attempt

    def _veto(self, current: "_Attempt", error: UsageError) -> None:
        current.mistake = current.mistake or error
        self._manager.report_error(str(error))


class _ResultBuffer(NamedTuple):
    """Room for the result of a gradient that this rank did not produce."""

    buffer: native.Buffer
    tensor: Any = None  # On a GPU, the tensor that owns the memory of `buffer`.

    def array(self) -> Any:
        return self.buffer.export() if self.tensor is None else self.tensor


class _Attempt:
    """The memory that the native side may use in one attempt."""

    def __init__(self, number: int) -> None:
        self.number = number  # 0 between steps.
        self.loans: dict[str, Loan] = {}
        self.spare: dict[str, _ResultBuffer] = {}
        self.mistake: UsageError | None = None


def clip_global_norm(
    arrays: Iterable[object],
    max_norm: float,
    p: float = 2.0,
    groups: Sequence[Group] = (),
    *,
    uncounted: Iterable[object] = (),
) -> float:
    """Scales the arrays so that their p-norm over the ranks of `groups` is at most `max_norm`.

    Returns the norm as it was before. If that is not finite they are left alone. `uncounted` arrays
    are scaled but left out of the norm. An array that every rank has whole must count once, so all
    ranks but one pass it as uncounted.

    Blocks for one collective in each group, so every rank must call it, also one with no arrays.
    Raises PeerError if another rank fails.
    """
    spanned = [(group.session.for_collective(), group.name) for group in groups]
    try:
        limit, power = _options.number("max_norm", max_norm), _options.number("p", p)
        clips = limit != math.inf
        counted = [Loan(array, writable=clips) for array in arrays]
        scaled = counted + [Loan(array, writable=True) for array in uncounted] if clips else []
    except LightshipError:
        # The other ranks are waiting, so join the collective with a NaN limit, which fails it.
        with contextlib.suppress(LightshipError):
            native.clip_norm([], [], math.nan, _valid_power(p), spanned)
        raise
    norm = native.clip_norm(
        _buffers(counted), _buffers(scaled), limit, power, spanned, _gpu.own_stream()
    )
    for loan in scaled:
        loan.write_back()
    return norm


def _valid_power(p: object) -> float:
    return math.inf if p == math.inf else 2.0


def _buffers(loans: Iterable[Loan]) -> list[native.Buffer]:
    return [loan.buffer for loan in loans]
