"""DiLoCo's loop over inner steps, and what happens between two of them."""

import array
import math
import time
from collections.abc import Generator, Iterator

from lightship import _options
from lightship.torch._model_manager import ModelManager
from lightship.torch._windows import WindowAveraging

# The seconds between a draining replica's tries to leave in the middle of a window.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 4.0
# The metric by which the replicas learn the pace of the fastest.
_FASTEST = "fastest_inner_step_seconds"
_TOPIC = 1 << 32  # Above those of evaluations.
# The first inner step may compile the model, and the median of three leaves it out.
_STEPS_TO_MEASURE = 3


class InnerLoop:
    """Decides when a replica sends its progress, votes, leaves inner steps out, and leaves.

    All the ranks of a replica must decide alike, or some would wait for the rest in an inner step.
    """

    def __init__(self, averaging: WindowAveraging, *, balanced: bool, may_use_nccl: bool) -> None:
        self._averaging = averaging
        self._window = averaging.progress
        self._balanced = balanced
        self._may_use_nccl = may_use_nccl
        self.inner_step = 0

    def run(self, manager: ModelManager, until: int | None) -> Iterator[int]:
        """As DiLoCo.steps."""
        window = self._window
        last = None if until is None else -(-_options.integer("until", until, 64) // window.length)
        next_try, pause = -math.inf, _FIRST_PAUSE
        while manager.start_step(last):
            leaving = False
            # A replica whose state is still arriving only follows.
            while manager.contributing and window.done < window.length and not leaving:
                seconds = yield from self._inner_step(manager)
                may_leave = time.monotonic() >= next_try
                leaving = self._after_inner_step(manager, seconds, may_leave=may_leave)
            if leaving and window.done < window.length:
                # A checkpoint or a successor goes on from this inner step.
                manager.report_error("this replica is leaving in the middle of a window")
                manager.should_commit()
                # The last holder is kept while a successor sets up. It trains on meanwhile, since a
                # veto after every inner step would soon use up max_retries.
                next_try, pause = time.monotonic() + pause, min(2 * pause, _LONGEST_PAUSE)
            else:
                self._commit(manager)

    def _inner_step(self, manager: ModelManager) -> Generator[int, None, float]:
        """Yields to the caller's inner step, and returns how long that took."""
        steps, session = manager.__lightship_steps__(), manager.__lightship_session__()
        averaging, window, attempt = self._averaging, self._window, steps.position.attempt
        left = window.length - window.done
        if left <= averaging.delay and averaging.sent_in != attempt:
            self._share_pace(manager)
            averaging.send(steps.position, early=True)
        if left <= averaging.delay and not session.vote and left <= self._vote_ahead(manager):
            steps.vote_in_background()
        window.open_inner_step()
        self.inner_step = manager.step * window.length + window.done
        began, collectives = time.monotonic(), session.collectives
        try:
            yield self.inner_step
        except GeneratorExit:
            steps.abandon(attempt)
            raise
        window.runs_collectives |= session.collectives != collectives
        window.count_inner_step(steps.data_order.describe(manager.step))
        return time.monotonic() - began

    def _vote_ahead(self, manager: ModelManager) -> int:
        """How many of a window's last inner steps may run beside its vote."""
        # A vote closes the step to collectives. Its retry would launch NCCL's kernels out of turn
        # with the replica's own, and would hand a successor the state of no agreed inner step.
        shares_gpus = self._may_use_nccl and manager.ranks_per_replica > 1
        if self._window.runs_collectives or shares_gpus or self._window.leaving:
            return 0
        # A rolling joiner gets its state only until the verdict.
        followed = manager.process_group.size > manager.num_participants
        return math.ceil(self._averaging.delay / 8) if followed else self._averaging.delay

    def _after_inner_step(self, manager: ModelManager, seconds: float, *, may_leave: bool) -> bool:
        """Returns whether the replica is to try to leave now, as some rank has been asked to."""
        position, window = manager.__lightship_steps__().position, self._window
        if (vote := manager.__lightship_session__().vote) is not None:
            vote.serve()
            return False
        asked = may_leave and manager.drain_requested
        if not (agreed := _largest(manager, asked, window.runs_collectives, seconds)):
            return position.stranded
        leaving, window.runs_collectives, seconds = bool(agreed[0]), bool(agreed[1]), agreed[2]
        window.leaving |= leaving
        if self._balanced and self._averaging.sent_in != position.attempt:
            window.pace.count(seconds)
            if manager.num_participants > 1:
                self._keep_up(manager)
        return leaving

    def _keep_up(self, manager: ModelManager) -> None:
        window, pace, session = self._window, self._window.pace, manager.__lightship_session__()
        due = window.done >= min(_STEPS_TO_MEASURE, window.length - self._averaging.delay)
        if due and pace.fastest is None:
            # No vote has named the fastest yet. It is the first to come this far.
            with session.blocking():
                pace.fastest = float(session.native.agree(_TOPIC, str(pace.seconds)))
        if agreed := _largest(manager, pace.to_leave_out()):
            window.pass_over(pace.skip(window.done, int(agreed[0])))

    def _share_pace(self, manager: ModelManager) -> None:
        unsent = self._averaging.sent_in != manager.__lightship_steps__().position.attempt
        if unsent and (seconds := self._window.pace.seconds):
            manager.record(_FASTEST, seconds, op="min")

    def _commit(self, manager: ModelManager) -> None:
        steps, pace = manager.__lightship_steps__(), self._window.pace
        self._share_pace(manager)
        if not steps.commit():
            return
        if self._balanced:
            pace.fastest = manager.metrics.get(_FASTEST, pace.fastest)
        # During a vote the ranks could not tell each other of a drain. The last replica must know
        # before the next step, at whose start it hands its inner state over.
        if self._averaging.delay and manager.num_participants == 1 and not steps.position.stranded:
            self._window.leaving |= any(_largest(manager, manager.drain_requested))


def _largest(manager: ModelManager, *values: float) -> list[float]:
    """The largest of each value over the replica's ranks, or nothing if one of them has failed."""
    if manager.ranks_per_replica == 1:
        return list(values)
    shared = array.array("d", values)
    with manager.__lightship_steps__().saving_if_final():
        return shared.tolist() if manager.replica_group.allreduce(shared, "max").wait() else []
