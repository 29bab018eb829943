"""When checkpoints are written and removed, and which one a replica resumes from."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from lightship import _mailbox, _options
from lightship._errors import StateError, UsageError
from lightship.torch import _checkpoint_files
from lightship.torch._position import Position
from lightship.torch._training_state import TrainingState

T = TypeVar("T")

_COMPLETE = re.compile(r"step-([0-9]+)")
_LEFTOVER = re.compile(r"\.(?:writing|removing)-([0-9]+)-[0-9]+")


@dataclass(frozen=True)
class Checkpoints:
    """Has the primary replica save to `directory`, and every replica resume from there.

    It saves after each `every`-th step, when the job finishes and when it is drained, and leaves
    the last `keep`. The other replicas wait for it, for up to `timeout`. All ranks of a replica
    must see the same directory, and no other job may use it.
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
        self._saved_step = self._tried_step = 0

    def resume(self, position: Position, state: TrainingState) -> None:
        """Loads the newest checkpoint that is whole. Raises StateError if all are damaged."""
        damage = []
        for _, path in _on_rank_zero(position, lambda: self._list(_COMPLETE)):
            try:
                _checkpoint_files.read(path, position, state)
            except OSError as error:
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

    def claim_turn(self, position: Position) -> bool:
        """Whether a periodic save is due here. True once for a step, even if the save fails."""
        step = position.step
        if not position.is_primary or step % self._every or step == self._tried_step:
            return False
        self._tried_step = step
        return True

    def needs_save(self, position: Position) -> bool:
        """Whether this is the primary, and has not saved this step."""
        return position.is_primary and position.step != self._saved_step

    def save(self, position: Position, state: TrainingState) -> None:
        """Writes a checkpoint and removes the oldest. Raises StateError if it cannot."""
        # An epoch has one primary, so one that was dropped cannot write into its successor's files.
        writing = self._directory / f".writing-{position.step}-{position.epoch}"
        try:
            _checkpoint_files.write(writing, position, state)
            _on_rank_zero(position, lambda: self._publish(writing, position, state))
        except OSError as error:
            if position.rank == 0:
                shutil.rmtree(writing, ignore_errors=True)
            raise StateError(
                f"cannot save step {position.step} in {self._directory}: {error}"
            ) from error
        self._saved_step = position.step

    def _publish(self, writing: Path, position: Position, state: TrainingState) -> None:
        _checkpoint_files.seal(writing, position, state)
        final = self._directory / f"step-{position.step:08}"
        if final.exists():
            final.rename(self._directory / f".removing-{position.step}-{position.epoch}")
        writing.rename(final)
        _checkpoint_files.sync(self._directory)
        _mailbox.log(logging.INFO, f"{position.replica}: saved {final}")
        # A checkpoint of a later step is from another lineage, and must not count towards `keep`.
        ours = [(step, path) for step, path in self._list(_COMPLETE) if step <= position.step]
        for step, path in ours[self._keep :]:
            path.rename(self._directory / f".removing-{step}-{position.epoch}")
        for step, path in self._list(_LEFTOVER):
            if step <= position.step:
                shutil.rmtree(path, ignore_errors=True)

    def _list(self, kind: re.Pattern[str]) -> list[tuple[int, Path]]:
        """Lists the entries whose names match `kind`, each with its step, newest first."""
        found = ((kind.fullmatch(path.name), path) for path in self._directory.iterdir())
        listed = [(int(match[1]), path) for match, path in found if match]
        if kind is _COMPLETE:
            listed = [entry for entry in listed if _checkpoint_files.is_sealed(entry[1])]
        return sorted(listed, reverse=True)


def _on_rank_zero(position: Position, task: Callable[[], T]) -> T:
    """Runs `task` on rank 0. Every rank of the replica gets its result, or its OSError."""
    if position.ranks_per_replica == 1:
        return task()
    box: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            box = [task()]
        except OSError as error:
            box = [error]
    dist.broadcast_object_list(box, src=0)
    outcome: T | OSError = box[0]
    if isinstance(outcome, OSError):
        raise outcome
    return outcome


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
