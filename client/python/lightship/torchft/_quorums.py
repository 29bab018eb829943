"""torchft's sequence of start_quorum, allreduce and should_commit, as Lightship's steps."""

import collections
import logging
import signal
import threading
import traceback
from typing import Any, NoReturn

import torch

from lightship import _mailbox
from lightship._errors import JobError, UsageError
from lightship._manager import Manager
from lightship._state import Traits
from lightship.torch._shards import local
from lightship.torchft._refusals import refusal
from lightship.torchft._state import State
from lightship.torchft.work import ManagedWork

_STATE = "torchft"
# Half of what a group may have running. A loop that reduces each tensor by itself can have more.
_MAX_RUNNING = 512
_QUANTIZABLE = (torch.float16, torch.bfloat16, torch.float32)


class ExceptionWithTraceback(Exception):
    """What Manager.errored returns."""

    def __init__(self, e: BaseException) -> None:
        self.original_exception = e
        self.stack_trace = "".join(traceback.format_exception(e))
        super().__init__(f"{e}\n{self.stack_trace}")


class Quorums:
    """A rank's place in the latest quorum, and what has gone wrong since that began."""

    def __init__(self, manager: Manager, state: State, *, audited: bool, retries: int | None):
        self.manager = manager
        self.state = state
        self.participants = 0
        self.rank: int | None = None
        self.participating = False
        self._lane = manager.process_group.__lightship_group__()
        self._audited = audited
        self._retries = retries
        self._refusals = 0
        self._registered = False
        self._started = False
        self._reduced_since_vote = False
        self._lock = threading.RLock()
        self._error: ExceptionWithTraceback | None = None
        self._running = collections.deque[ManagedWork]()

    def start(self) -> None:
        if self._lane.in_step:
            # The loop has skipped the vote, as a GradScaler does. A sound step can serve again.
            if self.error() is None:
                return
            self.vote()
        if not self._registered:
            self._register()
        epoch = self.manager.epoch
        if not self.manager.start_step():
            self.leave()
        if self.manager.epoch != epoch and not self.manager.contributing:
            self._discard_partial_heal()
        self.state.accept()
        with self._lock:
            self._error = None
            self._running.clear()
        self._started = True
        self.participants = self.manager.num_participants
        self.rank = self._lane.rank if self.manager.contributing else None
        self.participating = self.manager.contributing and not self.state.has_arrived

    def require_start(self, call: str) -> None:
        if not self._started:
            raise UsageError(
                f"{call} came before the first step; call the Optimizer's zero_grad(), or "
                "start_quorum(), first"
            )

    def allreduce(
        self, tensors: list[torch.Tensor], reduce_op: Any, *, quantize: bool = False
    ) -> ManagedWork:
        self.require_start("an allreduce")
        op = str(getattr(reduce_op, "op", reduce_op).name).lower()
        if op not in ("avg", "sum", "max", "min"):
            raise refusal(f"allreduce by {op.upper()}", "there are AVG, SUM, MAX and MIN")
        if op == "avg" and not all(tensor.is_floating_point() for tensor in tensors):
            raise UsageError("only floating-point tensors can be averaged; use ReduceOp.SUM")
        if self.state.has_arrived and op in ("avg", "sum"):
            for tensor in tensors:
                local(tensor).zero_()  # It was computed from stale weights.
        self._make_room()
        rounded = _QUANTIZABLE if quantize and op in ("avg", "sum") else ()
        started = [
            self._lane.submit(
                "allreduce", each, op=op, launches=True, quantized=each.dtype in rounded
            )
            for each in tensors
        ]
        work = ManagedWork(started, list(tensors), in_step=self._lane.in_step)
        if isinstance(mistake := work.error, UsageError):
            raise mistake
        with self._lock:
            self._running.append(work)
            self._reduced_since_vote = True
        return work

    def report_error(self, error: BaseException) -> None:
        with self._lock:
            self._error = ExceptionWithTraceback(error)
        self.manager.report_error(error)

    def error(self) -> ExceptionWithTraceback | None:
        self._reap()
        return self._error

    def vote(self) -> bool:
        self.require_start("should_commit()")
        committed = self._decide() if self._lane.in_step else self._decide_again()
        if committed:
            self.state.step += 1
            self.state.batches += self.participants
        self._refusals = 0 if committed else self._refusals + 1
        if self._retries is not None and self._refusals > self._retries:
            raise JobError(
                f"should_commit failed {self._refusals} times in a row, which is more than "
                f"max_retries={self._retries}; the last cause was: {self.manager.last_error}"
            )
        return committed

    def leave(self) -> NoReturn:
        """The loop cannot be told that its steps are over, so the program ends here.

        After a drain its code is that of a death by SIGTERM, so that it does not pass for the end.
        """
        drained = self.manager.outcome in (None, "drained")
        why = "this replica has been drained" if drained else "the job has finished"
        _mailbox.log(logging.WARNING, f"exiting at step {self.state.step}, since {why}")
        self.close()
        raise SystemExit(128 + signal.SIGTERM if drained else 0)

    def close(self) -> None:
        self.state.stop_watching(may_wait=False)
        self.manager.close()

    def _register(self) -> None:
        """This waits for the first step, since state functions may use what is made after them."""
        self.state.stop_watching(may_wait=True)
        self.state.warn_if_empty()
        if self.state.step:
            # When a job starts from checkpoints, the lighthouse chooses the latest by this.
            self._lane.session.native.restore_step(self.state.step)
        # Equal state need not be loaded. But of several ranks, all must load or none.
        alone = self.manager.ranks_per_replica == 1
        self._lane.session.traits[_STATE] = Traits(loads_only_itself=alone)
        # State that is not replicated is served from a copy, and by one donor. So it may hold what
        # a forward pass changes, such as batch-norm statistics, and what is each replica's own.
        self.manager.register_state(
            _STATE, save=self.state.save, load=self.state.receive, replicated=self._audited
        )
        self._registered = True

    def _discard_partial_heal(self) -> None:
        """Load functions may run collectives, so none is called unless all ranks have their state.

        A rank whose heal has failed refuses the step, and the whole replica is then healed again.
        """
        if self.manager.ranks_per_replica > 1:
            arrived = torch.tensor(self.state.has_arrived)
            if not (self.manager.replica_group.allreduce(arrived, "min").wait() and arrived):
                self.state.discard()

    def _decide(self) -> bool:
        self.state.load()
        committed = self.manager.should_commit()
        self._reap()
        self._reduced_since_vote = False
        return committed

    def _decide_again(self) -> bool:
        """torchft lets a quorum vote again, as a loop with two optimizers does.

        Where it can, the first verdict stands. A further step would let a joiner in, which is at
        the top of its loop while the others are near the end.
        """
        if self._refusals:
            return False
        error, epoch = self.error(), self.manager.epoch
        if not self._reduced_since_vote:
            if error is not None:
                what = "report_error between two votes of a quorum"
                raise refusal(what, "report it before the first, whose verdict stands") from error
            return True
        self.start()
        if error is not None:
            self.report_error(error.original_exception)
        elif self.manager.epoch != epoch:
            self.report_error(JobError("the quorum has changed since start_quorum()"))
        return self._decide()

    def _make_room(self) -> None:
        with self._lock:
            oldest = self._running[0] if len(self._running) >= _MAX_RUNNING else None
        if oldest is not None:
            oldest.wait_on_host()
        self._reap()

    def _reap(self) -> None:
        """Forgets the collectives that are over, and keeps the first error."""
        with self._lock:
            while self._running and self._running[0].is_completed():
                error = self._running.popleft().error
                if self._error is None and error is not None:
                    self._error = ExceptionWithTraceback(error)
