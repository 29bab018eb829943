"""The checkpoints in one directory: which are whole, and writing, reading and removing them.

All the ranks of a replica make the same calls, and get the same results and the same errors.
"""

import contextlib
import functools
import logging
import os
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec  # type: ignore[import-untyped]
from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]

from lightship import _mailbox
from lightship._errors import StateError, UsageError
from lightship.torch import _checkpoint_manifest, _checkpoint_state, _checkpoint_tensors
from lightship.torch._checkpoint_directory import Directory, Folder
from lightship.torch._checkpoint_disk import Disk
from lightship.torch._checkpoint_manifest import Manifest
from lightship.torch._checkpoint_objects import ObjectStore
from lightship.torch._checkpoint_state import Snapshot
from lightship.torch._checkpoint_tensors import Reader, Written
from lightship.torch._ranks import Ranks
from lightship.torch._training_state import TrainingState

# How often a joiner starts again because the live job has removed what it was reading.
_READS = 3


class CheckpointFiles:
    def __init__(self, location: str | os.PathLike[str], keep: int) -> None:
        self._directory = _open_directory(location)
        self.location = self._directory.location
        self._keep = keep
        # Whether a folder was whole when this replica wrote or read it, and its manifest then.
        self._known: dict[Folder, tuple[bytes | None, bool]] = {}

    def load_newest(self, ranks: Ranks, state: TrainingState, replica: str) -> int | None:
        """Loads the newest checkpoint that is whole, if the directory ever had one.

        If a live job removes them faster than they can be read, it loads nothing, and returns a
        step that the job has reached. Raises StateError if none is whole, or if it does not fit.
        """
        for _ in range(_READS):
            folders, leftovers = ranks.on_first(self._directory.entries)
            damage = []
            for folder in folders:
                try:
                    if self._load(ranks, folder, state):
                        where = self._directory.where(folder)
                        _mailbox.log(logging.INFO, f"{replica}: loaded {where}")
                        return None
                    break
                except _DamageError as error:
                    damage.append(str(error))
                    _mailbox.log(logging.WARNING, damage[-1])
            else:
                # A checkpoint is removed only once there is a newer one.
                damage += [
                    f"{self.location} has no checkpoint, but {leftover.name} shows that it had"
                    for leftover in leftovers
                    if leftover.action == "removing"
                ]
                if damage:
                    raise StateError(
                        f"{damage[0]}; restore a checkpoint, or remove them to start afresh"
                    )
                if leftovers:
                    unfinished = f"only the unfinished save {leftovers[0].name}"
                    _mailbox.log(logging.INFO, f"{replica}: {self.location} has {unfinished}")
                return None
        return folder.step

    def save(self, ranks: Ranks, snapshot: Snapshot, epoch: int) -> None:
        """Saves as the primary, and removes the oldest."""
        # An epoch has one primary, so one that was dropped cannot write into its successor's files.
        self._write(ranks, snapshot, epoch, replace=True)
        try:
            self._prune(ranks, snapshot.step, epoch)
        except (OSError, StateError) as error:
            _mailbox.log(logging.WARNING, f"cannot tidy {self.location}: {error}")

    def save_if_newest(self, ranks: Ranks, snapshot: Snapshot, timeout: float) -> None:
        """Saves unless the directory has that step or a later one. Replicas take turns at it."""
        with contextlib.ExitStack() as turn:
            ranks.on_first(lambda: turn.enter_context(self._directory.turn(timeout)))
            folders = ranks.on_first(self._directory.entries)[0]
            rivals = [folder for folder in folders if folder.step >= snapshot.step]
            # There may be many replicas and little time, so none reads the others' tensors.
            if not any(self._is_whole(ranks, folder, hashing=False) for folder in rivals):
                writer = ranks.on_first(lambda: secrets.randbits(63))
                damaged = any(folder.step == snapshot.step for folder in rivals)
                self._write(ranks, snapshot, writer, replace=damaged)

    def _load(self, ranks: Ranks, folder: Folder, state: TrainingState) -> bool:
        """False if the folder was removed or replaced meanwhile. Only True changes `state`."""
        where, content = self._directory.where(folder), None
        try:
            content = self._fetch(ranks, folder)
            manifest = self._check(ranks, folder, content, hashing=True)
            pieces = self._read(ranks, folder, manifest, state)
        except OSError as error:
            listed = folder in ranks.on_first(self._directory.entries)[0]
            if not listed or (content is not None and self._fetch(ranks, folder) != content):
                return False
            self._known[folder] = content, False
            raise _DamageError(f"cannot read {where}: {error}") from error
        if self._fetch(ranks, folder) not in (content, None):
            return False
        self._known[folder] = content, True
        _checkpoint_state.install(pieces, manifest.progress, state, where)
        return True

    def _read(
        self, ranks: Ranks, folder: Folder, manifest: Manifest, state: TrainingState
    ) -> dict[str, Any]:
        where, hashed = self._directory.where(folder), bool(manifest.files)

        def each(task: Callable[[], Any]) -> Any:
            """If the hashes are right, only the storage can fail in a way that an older mends."""

            def attempt() -> Any:
                try:
                    return task()
                except OSError:
                    raise
                except Exception as error:
                    why = f"{type(error).__name__}: {error}"
                    if hashed:
                        raise StateError(f"cannot load {where}: {why}") from error
                    raise OSError(why) from error

            return ranks.each(attempt)

        reader = each(lambda: Reader(self._directory, folder.name, hashed=hashed))
        count = _checkpoint_state.saved_ranks(reader)
        saved, stages = manifest.stages or (0,) * count, state.layout.stages.of_rank
        if max(saved) != max(stages):
            raise StateError(
                f"{where} was saved by {max(saved) + 1} stage(s) of a pipeline, and this replica "
                f"has {max(stages) + 1}; resume with the same stages"
            )
        if saved != stages:
            change = f"{where} was saved by {count} rank(s), and this replica has {ranks.count}"
            change += " in another order" if count == ranks.count else ""
            if manifest.bound_to_ranks:
                raise StateError(
                    f"{change}, but {manifest.bound_to_ranks[0]} cannot be divided anew, as its "
                    f"shards are not plain blocks of one tensor; resume with {count}"
                )
            differ = ranks.gather(each(lambda: _differing(reader, ranks, saved)))
            if names := sorted(set().union(*differ)):
                _mailbox.log(
                    logging.WARNING,
                    f"{change}. The state {', '.join(map(repr, names))} differed between them: "
                    "each rank loads its own, or rank 0's if it is new, and the rest is dropped",
                )
        rank, model = _predecessor(ranks.rank, stages, saved), state.layout.model
        pieces: dict[str, Any] = each(lambda: _checkpoint_state.read(reader, rank, model))
        return pieces

    def _fetch(self, ranks: Ranks, folder: Folder) -> bytes | None:
        return ranks.on_first(lambda: _checkpoint_manifest.fetch(self._directory, folder.name))

    def _check(
        self, ranks: Ranks, folder: Folder, content: bytes | None, *, hashing: bool
    ) -> Manifest:
        manifest = _checkpoint_manifest.decode(content, self._directory.where(folder))
        files = self._directory, folder.name, manifest
        ranks.on_first(lambda: _checkpoint_manifest.check_sizes(*files))
        if hashing:
            ranks.each(lambda: _checkpoint_manifest.check_hashes(*files, ranks.rank, ranks.count))
        return manifest

    def _is_whole(self, ranks: Ranks, folder: Folder, *, hashing: bool) -> bool:
        """Checks the manifest and the sizes. With `hashing`, also what this replica never read."""
        try:
            content = self._fetch(ranks, folder)
            if self._known.get(folder) == (content, False):
                return False
            hashing = hashing and self._known.get(folder) != (content, True)
            self._check(ranks, folder, content, hashing=hashing)
        except OSError as error:
            if folder in ranks.on_first(self._directory.entries)[0]:
                where = self._directory.where(folder)
                _mailbox.log(logging.WARNING, f"cannot read {where}: {error}")
            return False
        if hashing:
            self._known[folder] = content, True
        return True

    def _write(self, ranks: Ranks, snapshot: Snapshot, writer: int, *, replace: bool) -> None:
        directory = self._directory
        draft = ranks.on_first(lambda: directory.begin(snapshot.step, writer, replace=replace))
        published = False

        def write_own() -> tuple[list[Written], list[str]]:
            files = _checkpoint_tensors.write(directory, draft.folder, ranks.rank, snapshot.chunks)
            return files, snapshot.bound_to_ranks

        def publish(parts: list[tuple[list[Written], list[str]]]) -> tuple[Folder, bytes]:
            nonlocal published
            written = [file for files, _ in parts for file in files]
            chunks = (chunk for file in written for chunk in file.chunks)
            index = _checkpoint_tensors.write_index(directory, draft.folder, chunks)
            files = {_checkpoint_tensors.INDEX: index} | {w.name: w.file for w in written}
            bound = sorted({path for _, paths in parts for path in paths})
            content = Manifest(
                snapshot.step, snapshot.progress, files, bound, snapshot.stages
            ).encode()
            with directory.create(draft.folder, _checkpoint_manifest.NAME) as stream:
                stream.write(content)
            folder = directory.publish(draft)
            published = True
            _mailbox.log(logging.INFO, f"{snapshot.replica}: saved {directory.where(folder)}")
            for replaced in set(draft.replaces) - {folder}:
                self._tidy(directory.remove, replaced)
            return folder, content

        try:
            folder, content = ranks.combine(write_own, publish)
        except (OSError, StateError):
            if ranks.rank == 0 and not published:
                # If the storage is out of reach, a later save clears the draft away.
                with contextlib.suppress(Exception):
                    directory.discard(draft)
            raise
        self._known[folder] = content, True

    def _prune(self, ranks: Ranks, step: int, epoch: int) -> None:
        folders, leftovers = ranks.on_first(self._directory.entries)
        self._known = {folder: self._known[folder] for folder in folders if folder in self._known}
        # A checkpoint of a later step is from another lineage, and must not count for `keep`.
        ours = [folder for folder in folders if folder.step <= step]
        kept: set[int] = set()
        for folder in ours if len(ours) > self._keep else ():
            if len(kept) < self._keep:
                if self._is_whole(ranks, folder, hashing=True):
                    kept.add(folder.step)
            elif folder.step not in kept and ranks.rank == 0:
                self._tidy(self._directory.remove, folder)
        for leftover in leftovers if ranks.rank == 0 else ():
            # A later one may be the work of this primary's successor.
            if leftover.action == "removing" or (leftover.step, leftover.writer) <= (step, epoch):
                self._tidy(self._directory.clear, leftover)

    def _tidy(self, remove: Callable[[Any], None], entry: Any) -> None:
        try:
            remove(entry)
        except Exception as error:
            why = f"{type(error).__name__}: {error}"
            _mailbox.log(logging.WARNING, f"cannot remove {entry.name} in {self.location}: {why}")


class _DamageError(Exception):
    pass


def _predecessor(rank: int, stages: tuple[int, ...], saved: tuple[int, ...]) -> int:
    """The rank that saved in the same place of the same stage, or else that stage's first."""
    place = stages[:rank].count(stages[rank])
    candidates = [other for other, stage in enumerate(saved) if stage == stages[rank]]
    return candidates[place if place < len(candidates) else 0]


def _differing(reader: Reader, ranks: Ranks, saved: tuple[int, ...]) -> set[str]:
    """The pieces in which this rank's share of those that saved differs from its stage's first."""
    hashes = functools.cache(lambda rank: _checkpoint_state.fingerprints(reader, rank).items())
    return {
        name
        for rank in range(1 + ranks.rank, len(saved), ranks.count)
        for name, _ in hashes(rank) ^ hashes(saved.index(saved[rank]))
    }


def _open_directory(location: str | os.PathLike[str]) -> Directory:
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise UsageError(f"the checkpoint directory is {location!r}; it must be a path or a URL")
    scheme, separator, rest = text.partition("://")
    if not separator:
        scheme, separator, rest = text.partition(":/")
        if separator and scheme in fsspec.available_protocols():
            raise UsageError(
                f"the checkpoint directory is {text!r}, which looks like a URL that lost a slash, "
                f"as it does in a pathlib.Path; pass the string '{scheme}://{rest}'"
            )
        return Disk(Path(text))
    try:
        # An instance that the trainer shared could have stale listings of the directory.
        url = f"{scheme.lower()}://{rest}"
        filesystem, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    except ImportError as error:
        raise UsageError(
            f"cannot write checkpoints in {text}: fsspec's backend for {scheme}:// is missing. "
            f"{error}"
        ) from None
    except Exception as error:
        raise UsageError(
            f"cannot write checkpoints in {text}: {error}; give a local path, or a URL that fsspec "
            "knows"
        ) from None
    if isinstance(filesystem, LocalFileSystem):
        return Disk(Path(root))
    return ObjectStore(text, filesystem, root)
