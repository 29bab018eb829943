"""Checkpoints in an object store, or wherever else fsspec reaches. Nothing is renamed.

Files go straight into their folder. While it is written or removed, an empty object beside it, its
marker, hides it. So deleting the marker publishes a folder, and an interrupted save is no damage.
A marker is named as the leftover that it stands for.
"""

import contextlib
import functools
import itertools
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, cast

from lightship._errors import UsageError
from lightship.torch import _threads
from lightship.torch._checkpoint_directory import Directory, Draft, Folder, Leftover, parse

_TICKET = ".turn-"
# In seconds: how often a ticket is renewed, and after how long without that its holder is dead.
_RENEWAL = 0.5
_LEASE = 5.0


class ObjectStore(Directory):
    def __init__(self, location: str, filesystem: Any, root: str) -> None:
        """Tries a write, so that a bad place fails before any save."""
        super().__init__(location)
        self._fs = filesystem
        self._root = root.rstrip("/")
        probe = f".probe-{secrets.token_hex(8)}"
        try:
            self._make_folder("")
            self._put(probe)
            self._delete(probe)
        except Exception as error:
            raise UsageError(
                f"cannot write checkpoints in {location}: {type(error).__name__}: {error}; check "
                "that the bucket exists, and the endpoint and credentials that fsspec finds"
            ) from None

    def entries(self) -> tuple[list[Folder], list[Leftover]]:
        # Only files count, since some servers go on listing a folder whose last file has gone.
        below = (path.removeprefix(self._root) for path in self._ask(self._fs.find, ""))
        folders, leftovers = parse({path.lstrip("/").partition("/")[0] for path in below})
        hidden = {_hidden_by(leftover) for leftover in leftovers}
        return [folder for folder in folders if folder not in hidden], leftovers

    def sizes(self, folder: str) -> dict[str, int]:
        try:
            found = self._ask(functools.partial(self._fs.ls, detail=True), folder)
        except FileNotFoundError:
            return {}
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry["size"] for entry in found}

    def open(self, folder: str, file: str) -> BinaryIO:
        return cast(BinaryIO, self._fs.open(self._path(folder, file), "rb"))

    def create(self, folder: str, file: str) -> AbstractContextManager[BinaryIO]:
        return cast(BinaryIO, self._fs.open(self._path(folder, file), "wb"))

    def begin(self, step: int, writer: int, *, replace: bool) -> Draft:
        # No two writers ever share a folder. Each first marks one with a random suffix, and then
        # looks. Of two that do so at once, at least one sees the other and keeps its suffix.
        marker = Leftover("writing", step, writer, f".{secrets.token_hex(8)}")
        self._put(marker.name)
        folders, leftovers = self.entries()
        same_step = [folder for folder in folders if folder.step == step]
        if not same_step and [other for other in leftovers if other.step == step] == [marker]:
            claim, marker = marker, marker._replace(suffix="")
            self._put(marker.name)
            self._delete(claim.name)
        self._make_folder(_hidden_by(marker).name)
        return Draft(_hidden_by(marker).name, marker, same_step if replace else [])

    def publish(self, draft: Draft) -> Folder:
        if draft.leftover.name not in self.sizes(""):
            raise OSError("another replica has saved since, and has cleared this save away")
        self._delete(draft.leftover.name)
        return _hidden_by(draft.leftover)

    def discard(self, draft: Draft) -> None:
        self._put(draft.leftover.name)
        self._delete_folder(draft.folder)
        self._delete(draft.leftover.name)

    def remove(self, folder: Folder) -> None:
        marker = Leftover("removing", folder.step, 0, folder.suffix)
        self._put(marker.name)
        self._delete_folder(folder.name)
        self._delete(marker.name)

    def clear(self, leftover: Leftover) -> None:
        folder = _hidden_by(leftover)
        if leftover.action == "writing":
            # The writer's marker goes before its files, so that it cannot publish what remains.
            self._put(Leftover("removing", folder.step, 0, folder.suffix).name)
            self._delete(leftover.name)
            self._abort_uploads(folder.name)
        self.remove(folder)

    @contextlib.contextmanager
    def turn(self, timeout: float) -> Iterator[None]:
        # There are no locks. Tickets sort by age, and a holder that lives keeps changing its own.
        ticket = f"{_TICKET}{time.time_ns():020}-{secrets.token_hex(8)}"
        done = threading.Event()

        def renew() -> None:
            for count in itertools.count():
                with contextlib.suppress(Exception):
                    self._put(ticket, str(count).encode())
                if done.wait(_RENEWAL):
                    break
            with contextlib.suppress(Exception):
                self._delete(ticket)

        renewer = _threads.start(renew)
        try:
            self._await_earlier(ticket, time.monotonic() + timeout)
            yield
        finally:
            done.set()
            renewer.join(_LEASE)

    def _await_earlier(self, ticket: str, deadline: float) -> None:
        first_seen: dict[tuple[str, bytes], float] = {}
        while time.monotonic() < deadline:
            time.sleep(_RENEWAL)
            earlier = [name for name in self.sizes("") if _TICKET < name < ticket]
            if not earlier:
                return
            with contextlib.suppress(FileNotFoundError):
                seen = (min(earlier), self._fs.cat_file(self._path(min(earlier))))
                if time.monotonic() - first_seen.setdefault(seen, time.monotonic()) > _LEASE:
                    self._delete(min(earlier))

    def _path(self, *names: str) -> str:
        return "/".join([self._root, *filter(None, names)])

    def _ask(self, question: Callable[[str], Any], folder: str) -> Any:
        """Has fsspec forget the answer, since other replicas change the directory too."""
        try:
            return question(self._path(folder))
        finally:
            self._fs.invalidate_cache()

    def _put(self, name: str, content: bytes = b"") -> None:
        self._fs.pipe_file(self._path(name), content)

    def _delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def _make_folder(self, folder: str) -> None:
        """Some backends have real folders. Others would create a bucket whose name was mistyped."""
        first = self._root.lstrip("/").partition("/")[0]
        if self._fs.exists(self._root[: self._root.index(first)] + first):
            self._fs.makedirs(self._path(folder), exist_ok=True)

    def _delete_folder(self, folder: str) -> None:
        # fsspec's `rm` would take brackets and stars in the user's path for a pattern.
        for path in self._ask(self._fs.find, folder):
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(path)
        if self._ask(self._fs.exists, folder):
            # Not every backend can remove an empty folder, which does no harm.
            with contextlib.suppress(OSError, ValueError):
                self._fs.rmdir(self._path(folder))

    def _abort_uploads(self, folder: str) -> None:
        """S3 keeps the parts of a file whose writer died, and no listing shows them."""
        if not hasattr(self._fs, "call_s3"):
            return
        bucket, prefix, _ = self._fs.split_path(self._path(folder))
        # The right to do this is a separate one, and the bucket may have a rule for it instead.
        with contextlib.suppress(OSError):
            found = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/")
            for upload in found.get("Uploads", []):
                which = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                self._fs.call_s3("abort_multipart_upload", Bucket=bucket, **which)


def _hidden_by(marker: Leftover) -> Folder:
    return Folder.of(marker.step, marker.suffix)
