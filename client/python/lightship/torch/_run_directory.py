"""A framework's checkpoint directory, which appears whole or not at all, with the run's record."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from lightship._errors import StateError
from lightship.torch._run import Run, from_first_rank

RECORD = "lightship_run.json"
_UNFINISHED = re.compile(r"\.unfinished-(\d+)-[0-9a-f]{8}")


def save(
    run: Run,
    directory: str | os.PathLike[str],
    write: Callable[[Path], object],
    *,
    together: bool = True,
) -> bool:
    """Has `write` fill a folder that then becomes `directory`. Other replicas may do so at once.

    It returns false if that has this step of this job already, or a later one. All the ranks of a
    replica call it `together`, or else one alone.
    """
    target, record = Path(directory).absolute(), run.state_dict()
    step, first = record["progress"]["step"], run.replica.rank == 0 or not together

    def shared(value: bool) -> bool:
        return from_first_rank(value) if together else value

    def wait_for_ranks() -> None:
        if together and run.replica.ranks_per_replica > 1:
            dist.barrier()

    if shared(_is_current(target, record)):
        return False
    # A directory that exists may be a volume of its own.
    beside = target if shared(target.is_dir()) else target.parent
    staging = beside / f".unfinished-{step}-{zlib.crc32(run.replica.replica.encode()):08x}"
    folder = staging / target.name
    if first:
        for parent in (target, target.parent):
            _remove_unfinished(parent, before=step)
        shutil.rmtree(staging, ignore_errors=True)
    wait_for_ranks()
    folder.mkdir(parents=True, exist_ok=True)
    write(folder)
    wait_for_ranks()
    if first:
        (folder / RECORD).write_text(json.dumps(record), encoding="utf-8")
        _publish(folder, target, record)
        shutil.rmtree(staging, ignore_errors=True)
    wait_for_ranks()
    return True


def load(run: Run, directory: str | os.PathLike[str]) -> bool:
    """False for a checkpoint that the framework wrote without Lightship."""
    path = Path(directory) / RECORD
    try:
        run.load_state_dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return False
    except (StateError, ValueError) as error:
        raise StateError(f"cannot resume from {path}: {error}") from None
    return True


def _is_current(directory: Path, record: dict[str, Any]) -> bool:
    try:
        there = json.loads((directory / RECORD).read_bytes())
        later = there["progress"]["step"] > record["progress"]["step"]
        return bool(there == record or (later and there["writer"] == record["writer"]))
    except (LookupError, OSError, TypeError, ValueError):
        return False


def _publish(folder: Path, target: Path, record: dict[str, Any]) -> None:
    """A directory that exists may hold the user's other files, so it is not replaced whole."""
    try:
        folder.rename(target)
    except OSError:
        if not target.is_dir():
            raise
    else:
        return
    if _is_current(target, record):
        return
    # What says that a checkpoint is whole comes last, and that is in JSON.
    for entry in sorted(folder.iterdir(), key=lambda e: (e.name == RECORD, e.suffix == ".json")):
        if entry.is_dir():
            shutil.rmtree(target / entry.name, ignore_errors=True)
        entry.replace(target / entry.name)


def _remove_unfinished(parent: Path, before: int) -> None:
    for entry in parent.glob(".unfinished-*"):
        if (found := _UNFINISHED.fullmatch(entry.name)) and int(found[1]) < before:
            shutil.rmtree(entry, ignore_errors=True)
