"""Sets Lightning's counters of epochs, batches and steps from the run's progress."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightship.torch._run import Run


class Counters:
    """They read as if one process had computed every batch."""

    def __init__(self, trainer: Trainer, run: Run) -> None:
        self._run = run
        self._progress = run.progress
        self._loop = trainer.fit_loop.epoch_loop
        self._epochs = trainer.fit_loop.epoch_progress
        self._length = trainer.num_training_batches
        # Lightning has restored these two from any checkpoint.
        self.epochs_started: int = self._epochs.current.started  # type: ignore[attr-defined]
        self._total: int = self._loop.batch_progress.total.processed  # type: ignore[attr-defined]
        self._first = 0  # The number of the step's first batch.

    @property
    def last_batch(self) -> int:
        """In a step: the number of its last batch, unless a stream runs out before that."""
        return int(min(self._first + self._run.size, self._length)) - 1

    def adopt_stock_checkpoint(self) -> None:
        """Goes on at the checkpoint's last whole step. A stream has no place to go on from."""
        progress, batches = self._progress, self._loop.batch_progress
        started = self.epochs_started == self._epochs.current.ready
        done: int = batches.current.processed if started else 0  # type: ignore[attr-defined]
        length = self._run.epoch_length
        progress.step, progress.epoch = self._loop.global_step, self._epochs.current.ready - 1
        progress.epoch = max(progress.epoch, 0)
        progress.epoch_ended = done > 0 and (batches.is_last_batch or done >= self._length)
        if length is not None and not progress.epoch_ended:
            progress.batch = done - done % self._run.size
            self._total -= done - progress.batch

    def between_steps(self) -> None:
        progress = self._progress
        self._first = 0 if progress.epoch_ended else progress.batch
        epoch = progress.epoch + progress.epoch_ended
        for tracker in (self._epochs.total, self._epochs.current):
            _set(tracker, epoch)
            vars(tracker).update(ready=self.epochs_started, started=self.epochs_started)
        _set(self._loop.automatic_optimization.optim_progress.optimizer.step.total, progress.step)
        self._loop._batches_that_stepped = progress.step
        self._count_batches(self._first, last=False)

    def before_batch(self, number: int) -> None:
        self._count_batches(number, last=number + 1 == self._length)

    def after_commit(self) -> None:
        """The step's last batch has been processed, and is not yet complete."""
        progress, batches = self._progress, self._loop.batch_progress
        self._count_batches(progress.batch - 1, last=progress.epoch_ended)
        self._total += progress.batch - self._first
        batches.increment_ready()
        batches.increment_started()
        batches.increment_processed()

    def has_passed(self, interval: int, *, within_epoch: bool) -> bool:
        """After a commit: whether one of the step's batches made the count a multiple of that."""
        count = self._progress.batch if within_epoch else self._total
        return count // interval > (count - (self._progress.batch - self._first)) // interval

    def at_the_end(self) -> None:
        """An epoch that was cut short counts as complete."""
        self.between_steps()
        if self._progress.batch:
            for tracker in (self._epochs.total, self._epochs.current):
                _set(tracker, self._progress.epoch + 1)

    def save(self) -> dict[str, int]:
        return {"epochs_started": self.epochs_started, "total": self._total}

    def load(self, saved: Mapping[str, Any]) -> None:
        self.epochs_started, self._total = saved["epochs_started"], saved["total"]

    def _count_batches(self, count: int, *, last: bool) -> None:
        batches = self._loop.batch_progress
        _set(batches.current, count)
        _set(batches.total, self._total + count - self._first)
        batches.is_last_batch = last


def _set(tracker: object, count: int) -> None:
    """Sets all of `ready`, `started`, `processed` and `completed` that it has."""
    vars(tracker).update(dict.fromkeys(vars(tracker), count))
