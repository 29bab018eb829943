"""One rank's membership of a job."""

import base64
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, Literal, cast, overload

from lightship import _gpu, _mailbox, _options, _state
from lightship._errors import StateError, UsageError
from lightship._extension import native
from lightship._process_group import ProcessGroup
from lightship._session import Session
from lightship._typing import Self, Unpack
from lightship._work import Work

Outcome = Literal["finished", "finished_elsewhere", "drained"]

_FOREVER = 2**63 - 1


class Manager:
    """One rank's membership of a job.

        with lightship.Manager(min_replicas=2) as manager:
            manager.register_state("weights", weights)
            for step in manager.steps(1000):
                gradients = compute(manager.batches())
                manager.allreduce(gradients, op="avg").wait()
                if manager.should_commit():
                    weights -= learning_rate * gradients

    Change registered state only between a true `should_commit` and the next step. The failure of a
    peer or a lighthouse raises nothing: it refuses a step, or makes a call take longer.

    `register_state`, `load_state_dict`, `finish` and the calls that start and decide steps are for
    one thread at a time. The rest may be called from any. Ctrl-C in one that blocks takes this rank
    out of the job.
    """

    def __init__(self, **options: Unpack[_options.Options]) -> None:
        """Blocks until a lighthouse has accepted this rank, for up to `lighthouse_timeout`.

        `lightship.Options` lists the keywords.
        """
        checked = _options.check(options)
        _mailbox.start()
        native.suggest_nccl(_gpu.packaged_nccl() or "")
        self._session = Session(native.Session(checked))
        self._session.belong_to(self)
        self._states: list[_state.State] = []
        self._deadlines: list[float] = []

    def __lightship_session__(self) -> Session:
        return self._session

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        clean = error is None or (isinstance(error, SystemExit) and not error.code)
        self._session.close(may_finish=clean)

    def close(self) -> None:
        """Leaves the job, and after the outcome "finished" marks it complete. May be repeated."""
        self._session.close(may_finish=True)

    @overload
    def register_state(
        self, name: str, array: object, *, replicated: bool = True, frozen: bool = False
    ) -> None: ...
    @overload
    def register_state(
        self,
        name: str,
        *,
        save: Callable[[], object],
        load: Callable[[Any], object],
        replicated: bool = True,
        frozen: bool = False,
    ) -> None: ...
    def register_state(
        self,
        name: str,
        array: object = None,
        *,
        save: Callable[[], object] | None = None,
        load: Callable[[Any], object] | None = None,
        replicated: bool = True,
        frozen: bool = False,
    ) -> None:
        """Declares what a heal carries: everything that an update changes.

        Give an array, which is healed in place, or two callbacks. `load` gets what a peer's `save`
        returned. Both run on the training thread, and must use no collectives. `save` is also
        called now, and StateError names any part of its result that cannot be encoded.

        `replicated=False` is for state that differs between replicas, or that a forward pass
        changes. It is served from a copy, and is not audited. `frozen=True` is for large state
        that no update changes. An audit within a step reads only a sixteenth of it.

        With heal="rolling", the arrays that `save` returns are written in place, and `load` may be
        given those very arrays.
        """
        name = _options.text("name", name)
        self._session.end_abandoned_step(self.should_commit)
        state: _state.State
        if array is None and callable(save) and callable(load):
            traits = self._session.traits.pop(name, _state.Traits())
            state = _state.CallbackState(name, save, load, traits)
        elif array is not None and save is None and load is None:
            try:
                state = _state.ArrayState(array)
            except UsageError as error:
                raise UsageError(f"cannot register state {name!r}: {error}") from None
        else:
            raise UsageError(f"state {name!r} needs either an array, or functions save= and load=")
        _state.register(
            self._session.native,
            name,
            state,
            self._session.run_callback,
            replicated=bool(replicated),
            frozen=bool(frozen),
        )
        self._states.append(state)

    def state_dict(self) -> dict[str, str]:
        """The step and the batches used so far, to keep in a checkpoint beside the state."""
        return {"progress": base64.b64encode(self._session.native.save_progress()).decode()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes with loading a checkpoint, before the first step. A live job's state wins."""
        try:
            progress = base64.b64decode(state["progress"], validate=True)
        except (LookupError, TypeError, ValueError) as error:
            raise StateError(f"that is not what state_dict() returned: {error!r}") from None
        self._session.native.restore_progress(progress)

    def steps(self, until: int | None = None) -> Iterator[int]:
        """Starts steps and yields `step`, which repeats after a refusal and jumps after a heal.

        Leaving the loop in the middle of a step, by `break` or an exception, vetoes that step.
        """
        while self.start_step(until):
            attempt = self._session.native.attempt()
            try:
                yield self.step
            except GeneratorExit:
                self._session.abandon(attempt, self.report_error)
                raise

    def start_step(self, until: int | None = None) -> bool:
        """Blocks until this rank is in a quorum, and heals it if it is behind.

        False once `until` steps are committed or the rank is to stop; `outcome` says which.
        """
        last = _FOREVER if until is None else _options.integer("until", until, bits=64)
        self._session.end_abandoned_step(self.should_commit)
        with self._session.blocking():
            return self._session.native.start_step(last)

    def should_commit(self) -> bool:
        """Waits for the collectives, votes, and returns the verdict, which all ranks share.

        True: apply the update. False: apply nothing, and start the step again.
        """
        with self._session.blocking():
            return self._session.native.should_commit()

    def report_error(self, reason: object) -> None:
        """Vetoes the step on all ranks. Outside a step it only sets `last_error`."""
        if isinstance(reason, BaseException):
            reason = f"{type(reason).__name__}: {reason}"
        self._session.native.report_error(_options.text("reason", str(reason)))

    def batches(self) -> list[int]:
        """The global indices of this replica's batches in this step. Empty outside a step."""
        return self._session.native.batches()

    @property
    def process_group(self) -> ProcessGroup:
        """The ranks with this rank's index in every replica. A failure here refuses the step."""
        return ProcessGroup(self, "lane")

    @property
    def replica_group(self) -> ProcessGroup:
        """The ranks of this replica."""
        return ProcessGroup(self, "replica")

    def allreduce(self, array: object, op: str = "sum", weight: float | None = None) -> Work:
        """The same as `process_group.allreduce`."""
        return self.process_group.allreduce(array, op, weight)

    def record(self, name: str, value: object, op: str = "avg", weight: object = 1) -> None:
        """Adds a scalar to this step's vote. After a commit `metrics` has it, reduced.

        `op` is "avg", which is weighted by `weight`, or "sum", "max" or "min".
        """
        self._session.native.record(
            _options.text("name", name),
            _options.number("value", value),
            _options.reduce_op(op),
            _options.number("weight", weight),
        )

    @property
    def metrics(self) -> dict[str, float]:
        """What was recorded in the last committed step, reduced over the contributing ranks."""
        return self._session.native.metrics()

    @contextlib.contextmanager
    def extend_deadline(self, duration: _options.Duration) -> Iterator[None]:
        """Inside the block, for up to `duration`, no replica is dropped as a straggler."""
        deadline = time.monotonic() + _options.seconds("duration", duration)
        self._deadlines.append(deadline)
        try:
            self._send_deadline()
            yield
        finally:
            self._deadlines.remove(deadline)
            self._send_deadline()

    def request_drain(self) -> None:
        """Asks for this whole replica to leave at a step boundary, so that no step is aborted."""
        self._session.native.request_drain()

    @property
    def drain_requested(self) -> bool:
        """Whether this rank has had a `request_drain` or a SIGTERM."""
        return self._session.native.drain_requested()

    def finish(self) -> None:
        """Ends the job early, between steps, with the outcome "finished"."""
        self._session.end_abandoned_step(self.should_commit)
        self._session.native.finish()

    @property
    def step(self) -> int:
        """The committed steps in this rank's state."""
        return self._session.native.step()

    def committed_step(self) -> int | None:
        """`step`, if the registered state is exactly that of a committed step, and otherwise None.

        It is None after a failed heal or a lost audit, and from a commit until the next step
        starts, since the update may be half applied. It still works after a final error.
        """
        return self._session.native.committed_step()

    @property
    def epoch(self) -> int:
        """The number of the last quorum, or 0."""
        return self._session.native.epoch()

    @property
    def num_participants(self) -> int:
        """The contributors in that quorum."""
        return self._session.native.num_participants()

    @property
    def contributing(self) -> bool:
        """False in a step without batches, in which this replica is healed or is a hot spare."""
        return self._session.native.contributing()

    @property
    def is_primary(self) -> bool:
        """True on all ranks of exactly one contributor: the one to write checkpoints."""
        return self._session.native.is_primary()

    @property
    def rank(self) -> int:
        """This rank's index in its replica."""
        return self._session.native.rank()

    @property
    def ranks_per_replica(self) -> int:
        """The number of ranks in every replica of the job."""
        return self._session.native.ranks_per_replica()

    @property
    def replica(self) -> str:
        """The replica's name."""
        return self._session.native.replica()

    @property
    def last_error(self) -> str | None:
        """Why the last step was refused. None after a commit."""
        return self._session.native.last_error() or None

    @property
    def outcome(self) -> Outcome | None:
        """Why the steps have ended, once they have."""
        return cast(Outcome | None, self._session.native.outcome())

    def _send_deadline(self) -> None:
        self._session.native.extend_deadline(max(self._deadlines, default=0) - time.monotonic())
