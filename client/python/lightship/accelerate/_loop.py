"""Runs the job's steps through the body of the script's own `for batch in loader`."""

import copy
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from accelerate.optimizer import AcceleratedOptimizer

from lightship import _mailbox
from lightship._errors import UsageError
from lightship.torch._run import Run


class _Turn(NamedTuple):
    """One run of the loop's body."""

    counts: bool  # Its batch is one of the step's, and no stand-in.
    commits: bool  # Its backward pass is the step's last on this replica.


class Loop:
    """The update is in the loop's body, so that has to run once for each step, on every replica.

    A replica with no batch in a step gets a stand-in, whose backward pass is left out. The script's
    own count of epochs cannot be healed, so a joiner passes through those that it has missed, each
    with one stand-in and no update.
    """

    def __init__(
        self,
        run: Run,
        optimizers: Sequence[AcceleratedOptimizer],
        first_batch: Callable[[], Any],
        set_update_due: Callable[[bool], None],
    ) -> None:
        self.run = run
        self._optimizers = optimizers
        self._first_batch = first_batch
        self._stand_in: list[Any] = []
        self._set_update_due = set_update_due
        self._turn: _Turn | None = None
        self._in_body = False
        self._computed = False  # A backward pass has run in this attempt.
        self._open = False  # The script's latest epoch has had a commit, and has not run out.
        self._ended = -1  # The last epoch that the script has been through.
        self._latest = 0  # The last that it has entered.
        self._unapplied = False  # No optimizer has stepped since the last commit.
        for optimizer in optimizers:
            optimizer.optimizer.register_step_post_hook(self._note_step)
        self._finished = False
        self.begun = False
        self.awaits_commit = False  # The body is running, and has no update to make so far.

    @property
    def reduces_next(self) -> bool:
        """Whether the ranks of the replica must reduce the next backward pass between them."""
        return self._turn is None or self._turn.commits

    @property
    def catching_up(self) -> bool:
        """Whether the script is passing through an epoch that the job had left before it came."""
        if self._in_body:
            return not self.run.in_step and self._turn is not None
        return self.begun and self._latest < self.run.progress.epoch and not self.run.finished

    def resume(self) -> None:
        """After a checkpoint is loaded, a script goes on with the epoch that it was saved in."""
        progress = self.run.progress
        self._ended = progress.epoch + progress.epoch_ended - 1

    def epochs(self, count: int) -> Iterator[int]:
        """Joins the job, and yields the epochs from the one that it is in."""
        run, progress, step = self.run, self.run.progress, self.run.progress.step
        if not self.begun and run.begin():
            self.begun, self._ended = True, progress.epoch - 1
            # After a heal, the state is past what the script does at the start of this epoch.
            self._latest = progress.epoch - (progress.step != step)
        while not run.finished and (epoch := max(self._ended + 1, progress.epoch)) < count:
            self._ended = epoch - 1
            yield epoch
            self._tidy_after_break()
            self._ended = epoch

    def batches(self) -> Iterator[Any]:
        """One epoch of the script's."""
        run, progress = self.run, self.run.progress
        if self._finished:
            raise UsageError(
                "end_training() or load_state() has ended the job, which cannot train again; call "
                "load_state() before the first step or after the last"
            )
        self._tidy_after_break()
        epoch, empty = self._ended + 1, True
        self._latest = epoch
        while progress.epoch + progress.epoch_ended <= epoch and (run.in_step or run.begin()):
            self.begun, empty = True, False
            yield from self._attempt()
        if empty and not run.finished:
            yield from self._give(self._spare(), _Turn(counts=False, commits=False))
        self._ended, self._open = epoch, False
        self._set_update_due(not self.catching_up)

    def backward(self, compute: Callable[[], None]) -> None:
        """Commits after the step's last backward pass, since the update comes next in the body."""
        if self._turn is None:
            raise UsageError(
                "accelerator.backward() was called a second time for a batch, or outside the loop "
                "over the training DataLoader, which is the first prepared one that shuffles, or "
                "else the first. Add up a batch's losses, and call it once"
            )
        if self._turn.counts:
            self._computed = True
            compute()
        if self._turn.commits:
            self._turn, self._computed = None, False
            committed = self.run.commit()
            self._open |= committed
            self.awaits_commit, self._unapplied = not committed, committed
            self._set_update_due(committed)

    def finish(self) -> None:
        """The script has ended. So does the job, if most replicas' scripts have too."""
        run, self._finished = self.run, True
        self._tidy_after_break()
        run.stop(by_majority=True)
        while self.begun and (run.in_step or run.begin()):
            run.stop(by_majority=True)  # A heal takes the wish back.
            # A joiner has no say, so the others may go on. It cannot make their updates any more.
            if run.commit():
                run.replica.close()
                return

    def _attempt(self) -> Iterator[Any]:
        self._require_update()
        # A zero_grad() at the top of the body does nothing, since no update is due there.
        for optimizer in self._optimizers:
            optimizer.optimizer.zero_grad()
        for batch in self.run.batches():
            yield from self._give(batch.data, _Turn(counts=True, commits=batch.last))
        # There was no batch, or the body left out the last one's backward pass, as for a NaN.
        if self.run.in_step:
            yield from self._give(self._spare(), _Turn(counts=False, commits=True))
        if self.run.in_step:
            raise UsageError(
                "the loop over the training DataLoader has not called accelerator.backward(); "
                "call it for each batch, or read the data under torch.no_grad()"
            )

    def _note_step(self, *_: object) -> None:
        self._unapplied = False

    def _require_update(self) -> None:
        """A script may drop an update, as for a norm that is not finite, by zeroing it."""
        unapplied, self._unapplied = self._unapplied, False
        if not unapplied or any(each.step_was_skipped for each in self._optimizers):
            return
        groups = (group for each in self._optimizers for group in each.param_groups)
        if any(p.grad is not None and p.grad.any() for group in groups for p in group["params"]):
            raise UsageError(
                "the loop accumulates gradients by its own count, which differs between replicas. "
                "Give Accelerator the gradient_accumulation_steps, leave the loss undivided, and "
                "call optimizer.step() for every batch"
            )

    def _give(self, data: Any, turn: _Turn) -> Iterator[Any]:
        self._turn, self._in_body, self.awaits_commit = turn, True, True
        self._set_update_due(False)
        try:
            yield data
        finally:
            self._turn, self._in_body, self.awaits_commit = None, False, False

    def _spare(self) -> Any:
        self._stand_in = self._stand_in or [self._first_batch()]
        return copy.deepcopy(self._stand_in[0])  # The body may change what it is given.

    def _tidy_after_break(self) -> None:
        run = self.run
        self._turn, self._in_body, self.awaits_commit = None, False, False
        if run.in_step and self._computed:
            _mailbox.log(
                logging.WARNING,
                f"{run.replica.replica}: the loop was left between two batches of a step. Replicas "
                "get different numbers of batches, so decide on a break by accelerator.global_step",
            )
            run.abandon()
        elif self._open and not run.in_step:
            self._ended, self._open = self._ended + 1, False
            if run.progress.epoch == self._ended:
                run.end_epoch()
        self._computed = False
