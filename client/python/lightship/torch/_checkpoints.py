"""When checkpoints are written and removed, and which one a replica resumes from."""

import contextlib
import fcntl
import logging
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from lightship import _mailbox, _options
from lightship._errors import StateError, UsageError
from lightship.torch import _checkpoint_files
from lightship.torch._position import Position
from lightship.torch._ranks import Ranks
from lightship.torch._training_state import TrainingState

_COMPLETE = re.compile(r"step-([0-9]+)")
_LEFTOVER = re.compile(r"\.(?:writing|removing)-([0-9]+)-[0-9]+")


@dataclass(frozen=True)
class Checkpoints:
    """Has the primary replica save to `directory`, and every replica resume from there.

    It saves after each `every`-th step, when the job finishes and when it is drained, and leaves
    the last `keep`. The other replicas wait for it, for up to `timeout`. All ranks of a replica
    must see the same directory, and no other job may use it.

    A replica that gets a final error, or is drained with no lighthouse, saves its last committed
    step whether it is the primary or not.
    """

    directory: str | os.PathLike[str]
    _: KW_ONLY
    every: int
    keep: int = 3
    timeout: _options.Duration = 600.0


class Checkpointer:
    """Keeps one directory of checkpoints. All the ranks of a replica make the same calls."""

    def __init__(self, settings: Checkpoints) -> None:
        if not isinstance(settings, Checkpoints):
            raise UsageError("checkpoints must be given as Checkpoints(directory, every=steps)")
        self._every = _positive("every", settings.every)
        self._keep = _positive("keep", settings.keep)
        self.timeout = _options.seconds("timeout", settings.timeout)
        self._directory = _writable(settings.directory)
        self.resumed = False
        self._rescued = False
        self._damaged: set[Path] = set()
        self._saved_step = self._tried_step = 0

    def resume(self, position: Position, state: TrainingState) -> None:
        """Loads the newest checkpoint that is whole. Raises StateError if all are damaged."""
        damage = []
        for _, path in Ranks(position.ranks_per_replica).on_first(lambda: self._list(_COMPLETE)):
            try:
                _checkpoint_files.read(path, position, state)
            except OSError as error:
                self._damaged.add(path)
                damage.append(f"cannot read {path}: {error}")
                _mailbox.log(logging.WARNING, damage[-1])
            else:
                _mailbox.log(logging.INFO, f"{position.replica}: loaded {path}")
                return
        if damage:
            raise StateError(f"{damage[0]}; restore a checkpoint, or remove them to start afresh")

    def count_from(self, step: int) -> None:
        """Notes the step that `resume` led to, which needs no save."""
        self.resumed = True
        self._saved_step = self._tried_step = step

    def claim_turn(self, step: int) -> bool:
        """Whether a periodic save is due. True once for a step, on every replica."""
        if step % self._every or step == self._tried_step:
            return False
        self._tried_step = step
        return True

    def close(self) -> None:
        """Called when the Manager closes."""

    def save(self, position: Position, state: TrainingState) -> None:
        """Has the primary write a checkpoint and remove the oldest. StateError if it cannot."""
        ranks = Ranks(position.ranks_per_replica)
        # An epoch has one primary, so one that was dropped cannot write into its successor's files.
        self._write(position, state, ranks, position.epoch, replace=True)
        if position.rank != 0:
            return
        with contextlib.suppress(OSError):
            # A checkpoint of a later step is from another lineage, and must not count for `keep`.
            ours = [(step, path) for step, path in self._list(_COMPLETE) if step <= position.step]
            for step, path in ours[self._keep :]:
                self._remove(path, step, position.epoch)
            for step, path in self._list(_LEFTOVER):
                if step <= position.step:
                    shutil.rmtree(path, ignore_errors=True)

    def save_last(self, position: Position, state: TrainingState) -> None:
        """Once the steps have ended in good order, has the primary save what it has not yet."""
        if not position.is_primary or position.step == self._saved_step:
            return
        if _whole_on_all(position, Ranks(position.ranks_per_replica)):
            self.save(position, state)

    def rescue(self, position: Position, state: TrainingState) -> None:
        """Has a stranded replica save, unless the directory has that step or a later one.

        It cannot know whether others live, so any number of replicas may do this at once, beside a
        primary that trains on. Only the first call counts. Raises StateError if it cannot save.
        """
        if self._rescued or position.epoch == 0:
            return
        self._rescued = True
        self.stand_in(position, state)

    def stand_in(self, position: Position, state: TrainingState) -> None:
        """Saves as `rescue` does, for a primary whose state an audit has found wrong."""
        try:
            ranks = Ranks.regrouped(position.ranks_per_replica, 2 * self.timeout)
            if not _whole_on_all(position, ranks):
                return
            with contextlib.ExitStack() as turn:
                ranks.on_first(
                    lambda: turn.enter_context(_taking_turns(self._directory, self.timeout))
                )
                if ranks.on_first(self._newest_step) < position.step:
                    writer = ranks.on_first(lambda: secrets.randbits(63))
                    damaged = self._path(position.step) in self._damaged
                    self._write(position, state, ranks, writer, replace=damaged)
        except StateError:
            raise
        except (OSError, RuntimeError) as error:
            raise self._cannot_save(position, error) from error

    def _write(
        self, position: Position, state: TrainingState, ranks: Ranks, writer: int, *, replace: bool
    ) -> None:
        """`writer` is a number that no other replica uses for this step."""
        writing = self._directory / f".writing-{position.step}-{writer}"

        def publish() -> None:
            _checkpoint_files.seal(writing, position, state)
            final = self._path(position.step)
            if replace or (final.exists() and not _checkpoint_files.is_sealed(final)):
                self._remove(final, position.step, writer)
            try:
                writing.rename(final)
            except OSError:
                # A rename replaces no checkpoint. Another replica has just saved this step.
                if not _checkpoint_files.is_sealed(final):
                    raise
                shutil.rmtree(writing, ignore_errors=True)
            self._damaged.discard(final)
            _checkpoint_files.sync(self._directory)
            _mailbox.log(logging.INFO, f"{position.replica}: saved {final}")

        try:
            _checkpoint_files.write(writing, position, state, ranks)
            ranks.on_first(publish)
        except OSError as error:
            if position.rank == 0:
                shutil.rmtree(writing, ignore_errors=True)
            raise self._cannot_save(position, error) from error
        self._saved_step = position.step

    def _remove(self, path: Path, step: int, writer: int) -> None:
        """Removes a checkpoint, if another replica has not. It never looks whole meanwhile."""
        with contextlib.suppress(FileNotFoundError):
            aside = path.rename(self._directory / f".removing-{step}-{writer}")
            shutil.rmtree(aside, ignore_errors=True)

    def _cannot_save(self, position: Position, error: Exception) -> StateError:
        return StateError(f"cannot save step {position.step} in {self._directory}: {error}")

    def _path(self, step: int) -> Path:
        return self._directory / f"step-{step:08}"

    def _newest_step(self) -> int:
        """The step of the newest checkpoint that is not known to be damaged, or 0."""
        return next((step for step, path in self._list(_COMPLETE) if path not in self._damaged), 0)

    def _list(self, kind: re.Pattern[str]) -> list[tuple[int, Path]]:
        """Lists the entries whose names match `kind`, each with its step, newest first."""
        found = ((kind.fullmatch(path.name), path) for path in self._directory.iterdir())
        listed = [(int(match[1]), path) for match, path in found if match]
        if kind is _COMPLETE:
            listed = [entry for entry in listed if _checkpoint_files.is_sealed(entry[1])]
        return sorted(listed, reverse=True)


def _whole_on_all(position: Position, ranks: Ranks) -> bool:
    """Whether every rank's state is that of the same committed step. If not, logs a warning."""
    steps = set(ranks.gather(position.committed_step))
    if len(steps) == 1 and None not in steps:
        return True
    why = "its state is not that of one committed step"
    _mailbox.log(logging.WARNING, f"{position.replica}: saves no checkpoint, as {why}")
    return False


@contextlib.contextmanager
def _taking_turns(directory: Path, timeout: float) -> Iterator[None]:
    """Waits up to `timeout` for other processes to leave this block. One that dies has left it.

    That only spares work, so where the file system has no such locks, nobody waits.
    """
    deadline = time.monotonic() + timeout
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            descriptor = os.open(directory, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            while not _try_lock(descriptor) and time.monotonic() < deadline:
                time.sleep(0.02)
        yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _positive(name: str, value: object) -> int:
    if (number := _options.integer(name, value)) <= 0:
        raise UsageError(f"{name} is {number}; it must be positive")
    return number


def _writable(directory: str | os.PathLike[str]) -> Path:
    """Creates the directory and tries a write, so that a bad one fails before the first save."""
    if not isinstance(directory, str | os.PathLike) or "://" in str(directory) or directory == "":
        raise UsageError(f"the checkpoint directory is {directory!r}; it must be a local path")
    path = Path(directory).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UsageError(f"cannot write checkpoints in {path}: {error.strerror}") from None
    return path
