"""Checkpoints on a file system, where a rename publishes a folder or takes it away."""

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lightship._errors import UsageError
from lightship.torch._checkpoint_directory import Directory, Draft, Folder, Leftover, parse


class Disk(Directory):
    def __init__(self, path: Path) -> None:
        """Creates the directory and tries a write, so that a bad one fails before any save."""
        self._path = path.expanduser().absolute()
        super().__init__(str(self._path))
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path).close()
        except OSError as error:
            raise UsageError(
                f"cannot write checkpoints in {self._path}: {error.strerror}"
            ) from None

    def entries(self) -> tuple[list[Folder], list[Leftover]]:
        return parse(os.listdir(self._path))

    def sizes(self, folder: str) -> dict[str, int]:
        files = (path for path in (self._path / folder).iterdir() if path.is_file())
        return {path.name: path.stat().st_size for path in files}

    def open(self, folder: str, file: str) -> BinaryIO:
        return (self._path / folder / file).open("rb")

    @contextlib.contextmanager
    def create(self, folder: str, file: str) -> Iterator[BinaryIO]:
        with (self._path / folder / file).open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def begin(self, step: int, writer: int, *, replace: bool) -> Draft:
        leftover = Leftover("writing", step, writer)
        # An earlier run of the job may have died at the same step of the same epoch.
        _delete(self._path / leftover.name)
        (self._path / leftover.name).mkdir(parents=True)
        replaces = [folder for folder in self.entries()[0] if replace and folder.step == step]
        return Draft(leftover.name, leftover, replaces)

    def publish(self, draft: Draft) -> Folder:
        source, folder = self._path / draft.folder, Folder.of(draft.leftover.step)
        _sync(source)
        # Deleting takes long, and is for after the new checkpoint is in place.
        aside = self._set_aside(folder.name, folder.step) if folder in draft.replaces else None
        try:
            source.rename(self._path / folder.name)
        except OSError:
            # A rename replaces no checkpoint. Another replica has just saved this step.
            if not (self._path / folder.name).is_dir():
                raise
            _delete(source)
        _sync(self._path)
        if aside is not None:
            shutil.rmtree(aside, ignore_errors=True)  # What stays is a leftover like any other.
        return folder

    def discard(self, draft: Draft) -> None:
        _delete(self._path / draft.folder)

    def remove(self, folder: Folder) -> None:
        _delete(self._set_aside(folder.name, folder.step))

    def clear(self, leftover: Leftover) -> None:
        if leftover.action == "removing":
            _delete(self._path / leftover.name)
        else:
            _delete(self._set_aside(leftover.name, leftover.step))

    @contextlib.contextmanager
    def turn(self, timeout: float) -> Iterator[None]:
        deadline = time.monotonic() + timeout
        with contextlib.ExitStack() as stack:
            # Where the file system has no such locks, nobody waits.
            with contextlib.suppress(OSError):
                descriptor = os.open(self._path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                while not _try_lock(descriptor) and time.monotonic() < deadline:
                    time.sleep(0.02)
            yield

    def _set_aside(self, name: str, step: int) -> Path:
        aside = self._path / Leftover("removing", step, secrets.randbits(63)).name
        with contextlib.suppress(FileNotFoundError):
            (self._path / name).rename(aside)
        return aside


def _delete(path: Path) -> None:
    """Another replica may be deleting the same, or have done so."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _sync(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
