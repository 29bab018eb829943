"""A framework's checkpoint directory, which appears whole or not at all, with the run's record."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from lightship._errors import StateError
from lightship.torch._run import Run, from_first_rank

RECORD = "lightship_run.json"
_UNFINISHED = re.compile(r"\.unfinished-(\d+)-[0-9a-f]{8}")


def save(run: Run, directory: str | os.PathLike[str], write: Callable[[Path], object]) -> None:
    """Has `write` fill a folder that then becomes `directory`, unless this step is there already.

    All the ranks of a replica call it. Other replicas may be saving the same step.
    """
    target, record = Path(directory).absolute(), run.state_dict()
    text, step = json.dumps(record), record["progress"]["step"]
    if from_first_rank(_holds(target, text)):
        return
    staging = target.parent / f".unfinished-{step}-{zlib.crc32(run.replica.replica.encode()):08x}"
    folder, first = staging / target.name, run.replica.rank == 0
    if first:
        _remove_unfinished(target.parent, before=step)
        shutil.rmtree(staging, ignore_errors=True)
    _wait_for_ranks()
    folder.mkdir(parents=True, exist_ok=True)
    write(folder)
    _wait_for_ranks()
    if first:
        (folder / RECORD).write_text(text, encoding="utf-8")
        try:
            _publish(folder, target, text)
        except OSError:
            if not _holds(target, text):
                raise
        shutil.rmtree(staging, ignore_errors=True)
    _wait_for_ranks()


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


def _holds(directory: Path, text: str) -> bool:
    try:
        return (directory / RECORD).read_bytes() == text.encode()
    except OSError:
        return False


def _publish(folder: Path, target: Path, text: str) -> None:
    """A directory that exists may hold the user's other files, so it is not replaced whole."""
    if not target.exists():
        folder.rename(target)
    elif not _holds(target, text):
        for entry in sorted(folder.iterdir(), key=lambda entry: entry.name == RECORD):
            if entry.is_dir():
                shutil.rmtree(target / entry.name, ignore_errors=True)
            shutil.move(entry, target / entry.name)


def _remove_unfinished(parent: Path, before: int) -> None:
    for entry in parent.glob(".unfinished-*"):
        if (found := _UNFINISHED.fullmatch(entry.name)) and int(found[1]) < before:
            shutil.rmtree(entry, ignore_errors=True)


def _wait_for_ranks() -> None:
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.barrier()
