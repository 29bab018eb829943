"""Writes and removes checkpoints, without harm to what the job has saved at a later step.

A replica that was frozen or cut off may come to a save long after the others have gone on.
"""

import os
import pickletools
import uuid
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO

from lightship.torch._run import Run


class Moment(NamedTuple):
    """A step of one job."""

    writer: str
    step: int

    @staticmethod
    def of(run: Run) -> "Moment":
        return Moment(run.state_dict()["writer"], run.progress.step)

    def has_saved(self, path: Any) -> bool:
        return self._step_in(path) == self.step

    def is_before(self, path: Any) -> bool:
        """`ckpt_path="last"` takes the youngest of all files with such a name, so they are one."""
        folder, name = os.path.split(path)
        last, system, names = ModelCheckpoint.CHECKPOINT_NAME_LAST, get_filesystem(path), [name]
        system.invalidate_cache()
        if name.startswith(last) and system.isdir(folder):
            listed = map(os.path.basename, system.ls(folder, detail=False))
            names = [each for each in listed if each.startswith(last)]
        return any(self._step_in(os.path.join(folder, each)) > self.step for each in names)

    def _step_in(self, path: Any) -> int:
        """-1 unless this job has written the file. It reads no tensor, and unpickles nothing."""
        try:
            with get_filesystem(path).open(str(path)) as file, zipfile.ZipFile(file) as archive:
                pickles = [each for each in archive.namelist() if each.endswith("/data.pkl")]
                data = archive.read(pickles[0]) if pickles else b""
        except (OSError, zipfile.BadZipFile):
            return -1
        named = False
        for code, value, _ in pickletools.genops(data) if self.writer.encode() in data else ():
            if named and isinstance(value, int) and code.name.startswith(("BININT", "LONG1")):
                return value
            named |= value == "global_step"
        return -1


class Files:
    """The `moment` of a save or a removal is None outside a job."""

    def __init__(self) -> None:
        self._failed = False

    def write(
        self,
        io: CheckpointIO,
        moment: Moment | None,
        checkpoint: dict[str, Any],
        path: Any,
        storage_options: Any,
    ) -> None:
        """A local file appears whole or not at all, also if several replicas write it at once.

        Lightning's own way is a move from the system's temporary folder, which may be a slow copy.
        """
        self._failed = True
        if type(io) is TorchCheckpointIO and "://" not in str(path):
            target = Path(path).expanduser().absolute()
            unfinished = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
            try:
                io.save_checkpoint(checkpoint, unfinished, storage_options=storage_options)
                if not (moment and moment.is_before(target)):
                    unfinished.replace(target)
            finally:
                unfinished.unlink(missing_ok=True)
        elif not (moment and moment.is_before(path)):
            io.save_checkpoint(checkpoint, path, storage_options=storage_options)
        self._failed = False

    def remove(self, io: CheckpointIO, moment: Moment | None, path: Any) -> None:
        """A successor goes on after a save that has failed, and must keep what that replaces."""
        if not self._failed and not (moment and moment.is_before(path)):
            io.remove_checkpoint(path)
