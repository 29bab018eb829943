"""When checkpoints are written and removed, and which one a replica resumes from."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist

from lightship import _mailbox, _options
from lightship._errors import StateError, UsageError
from lightship.torch import _checkpoint_files

if TYPE_CHECKING:
    from lightship.torch._member import Member

T = TypeVar("T")

_COMPLETE = re.compile(r"step-([0-9]+)")
_SCRAP = re.compile(r"\.(?:writing|removing)-([0-9]+)-[0-9]+")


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
    """All the ranks of a replica make the same calls."""

    def __init__(self, settings: Checkpoints) -> None:
        if not isinstance(settings, Checkpoints):
            raise UsageError("checkpoints must be given as Checkpoints(directory, every=steps)")
        self._every = _positive("every", settings.every)
        self._keep = _positive("keep", settings.keep)
        self._timeout = _options.seconds("timeout", settings.timeout)
        self._directory = _writable(settings.directory)
        self._resumed = False
        self._saved_step = self._tried_step = 0

    def between_steps(self, member: "Member") -> None:
        if not self._resumed:
            self._resume(member)
            self._resumed = True
            self._saved_step = self._tried_step = member.step
        elif (
            member.is_primary and member.step % self._every == 0 and member.step != self._tried_step
        ):
            self._tried_step = member.step
            # After a failover the ranks may be a step apart. Unlike torch's, this wait then ends.
            if not member.replica_group.barrier().wait():
                return
            try:
                self._save(member)
            except StateError as error:
                _mailbox.log(logging.ERROR, f"{error}; training goes on")

    def at_end(self, member: "Member") -> None:
        if member.outcome in ("finished", "drained"):
            self._save(member)

    def _save(self, member: "Member") -> None:
        if not member.is_primary or member.step == self._saved_step:
            return
        # An epoch has one primary, so one that was dropped cannot write into its successor's files.
        writing = self._directory / f".writing-{member.step}-{member.epoch}"
        try:
            with member.extend_deadline(self._timeout):
                _checkpoint_files.write(writing, member)
                _on_rank_zero(member, lambda: self._publish(writing, member))
        except OSError as error:
            if member.rank == 0:
                shutil.rmtree(writing, ignore_errors=True)
            raise StateError(
                f"cannot save step {member.step} in {self._directory}: {error}"
            ) from error
        self._saved_step = member.step

    def _publish(self, writing: Path, member: "Member") -> None:
        _checkpoint_files.seal(writing, member)
        final = self._directory / f"step-{member.step:08}"
        if final.exists():
            final.rename(self._directory / f".removing-{member.step}-{member.epoch}")
        writing.rename(final)
        _checkpoint_files.sync(self._directory)
        _mailbox.log(logging.INFO, f"{member.replica}: saved {final}")
        # Later steps are not this history's, and must not push it out.
        ours = [(step, path) for step, path in self._list(_COMPLETE) if step <= member.step]
        for step, path in ours[self._keep :]:
            path.rename(self._directory / f".removing-{step}-{member.epoch}")
        for step, path in self._list(_SCRAP):
            if step <= member.step:
                shutil.rmtree(path, ignore_errors=True)

    def _resume(self, member: "Member") -> None:
        damage = []
        for _, path in _on_rank_zero(member, lambda: self._list(_COMPLETE)):
            try:
                _checkpoint_files.read(path, member)
            except OSError as error:
                damage.append(f"cannot read {path}: {error}")
                _mailbox.log(logging.WARNING, damage[-1])
            else:
                _mailbox.log(logging.INFO, f"{member.replica}: loaded {path}")
                return
        if damage:
            raise StateError(f"{damage[0]}; restore a checkpoint, or remove them to start afresh")

    def _list(self, kind: re.Pattern[str]) -> list[tuple[int, Path]]:
        """The newest first."""
        found = ((kind.fullmatch(path.name), path) for path in self._directory.iterdir())
        listed = [(int(match[1]), path) for match, path in found if match]
        if kind is _COMPLETE:
            listed = [entry for entry in listed if _checkpoint_files.is_sealed(entry[1])]
        return sorted(listed, reverse=True)


def _on_rank_zero(member: "Member", task: Callable[[], T]) -> T:
    """Every rank of the replica gets the result, or the OSError."""
    if member.ranks_per_replica == 1:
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
    """Finds out now, and not at the first save."""
    if not isinstance(directory, str | os.PathLike) or "://" in str(directory) or directory == "":
        raise UsageError(f"the checkpoint directory is {directory!r}; it must be a local path")
    path = Path(directory).expanduser().absolute()
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise UsageError(f"cannot write checkpoints in {path}: {error.strerror}") from None
    return path
