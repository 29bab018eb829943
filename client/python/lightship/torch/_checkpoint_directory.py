"""The names in a directory of checkpoints, and how a folder comes and goes in one piece."""

import abc
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple

_SUFFIX = r"(\.[0-9a-f]{16}|)"
_FOLDER = re.compile(rf"step-([0-9]+){_SUFFIX}")
_LEFTOVER = re.compile(rf"\.(writing|removing)-([0-9]+)-([0-9]+){_SUFFIX}")


class Folder(NamedTuple):
    """A checkpoint's folder. On an object store, a suffix tells apart those of one step."""

    step: int
    suffix: str
    name: str

    @classmethod
    def of(cls, step: int, suffix: str = "") -> "Folder":
        return cls(step, suffix, f"step-{step:08}{suffix}")


class Leftover(NamedTuple):
    """The trace of a save or a removal that is under way, or was interrupted."""

    action: str
    step: int
    writer: int
    suffix: str = ""

    @property
    def name(self) -> str:
        return f".{self.action}-{self.step}-{self.writer}{self.suffix}"


class Draft(NamedTuple):
    """A checkpoint that is being written into `folder`. No reader sees it yet."""

    folder: str
    leftover: Leftover
    replaces: list[Folder]


class Directory(abc.ABC):
    """Where checkpoints are kept. Any number of replicas may use it at once."""

    def __init__(self, location: str) -> None:
        self.location = location

    def where(self, folder: Folder) -> str:
        return f"{self.location.rstrip('/')}/{folder.name}"

    @abc.abstractmethod
    def entries(self) -> tuple[list[Folder], list[Leftover]]:
        """The checkpoints that were published, whole or not and newest first, and the leftovers."""

    @abc.abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """The files in a folder."""

    @abc.abstractmethod
    def open(self, folder: str, file: str) -> BinaryIO: ...

    @abc.abstractmethod
    def create(self, folder: str, file: str) -> AbstractContextManager[BinaryIO]:
        """Writes a file, which is durable after the block."""

    @abc.abstractmethod
    def begin(self, step: int, writer: int, *, replace: bool) -> Draft:
        """`writer` is a number that no other living replica uses for this step.

        With `replace`, the draft is to take the place of what the directory has of this step.
        """

    @abc.abstractmethod
    def publish(self, draft: Draft) -> Folder:
        """Makes a draft a checkpoint, at once. It fails if the draft has been cleared away."""

    @abc.abstractmethod
    def discard(self, draft: Draft) -> None: ...

    @abc.abstractmethod
    def remove(self, folder: Folder) -> None:
        """Removes a checkpoint, if another replica has not. It never looks damaged meanwhile."""

    @abc.abstractmethod
    def clear(self, leftover: Leftover) -> None:
        """Removes a leftover. Its writer, if that still lives, can publish nothing."""

    @abc.abstractmethod
    def turn(self, timeout: float) -> AbstractContextManager[None]:
        """Waits up to `timeout` for other processes to leave this block, or to die in it.

        That only spares work, so it may let several in.
        """


def parse(names: Iterable[str]) -> tuple[list[Folder], list[Leftover]]:
    """Sorts a directory's entries into folders, newest first, and leftovers. It ignores others."""
    folders, leftovers = [], []
    for name in names:
        if match := _FOLDER.fullmatch(name):
            folders.append(Folder(int(match[1]), match[2], name))
        elif match := _LEFTOVER.fullmatch(name):
            leftovers.append(Leftover(match[1], int(match[2]), int(match[3]), match[4]))
    return sorted(folders, reverse=True), leftovers
