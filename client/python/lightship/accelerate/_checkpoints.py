"""Where `save_state` writes and `load_state` reads, with or without automatic naming."""

import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from accelerate import Accelerator

from lightship import _mailbox
from lightship._errors import UsageError
from lightship.torch import _run_directory
from lightship.torch._run import Run

Write = Callable[[str], object]  # Accelerate's own `save_state`.


class Checkpoints:
    """Does the automatic naming in Accelerate's place, since a save goes to another name first."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._project = accelerator.project_configuration

    def attach(self, run: Run) -> None:
        """Has heals carry the number of the next checkpoint."""
        run.replica.register_state(
            "saves",
            save=lambda: self._project.iteration,
            load=lambda number: setattr(self._project, "iteration", number),
            replicated=False,
        )

    def save(self, run: Run, given: str | None, write: Write) -> Path:
        project = self._project
        if project.automatic_checkpoint_naming:
            directory = self._numbered(project.iteration)
        elif given is None:
            raise UsageError("save_state needs a directory, or automatic_checkpoint_naming")
        else:
            directory = Path(given)
        project.iteration += 1

        def duty() -> None:
            self._write(run, directory, write)
            if project.total_limit and self._accelerator.process_index == 0:
                for number in self._numbers()[: -project.total_limit]:
                    shutil.rmtree(self._numbered(number), ignore_errors=True)

        run.as_primary(duty)
        return directory

    def save_on_leaving(self, run: Run, write: Write) -> None:
        project = self._project
        if project.automatic_checkpoint_naming:
            self._write(run, self._numbered(project.iteration), write)
        elif project.project_dir is not None:
            self._write(run, Path(project.project_dir, "interrupted"), write)
        else:
            why = "the Accelerator has no project_dir"
            _mailbox.log(logging.WARNING, f"{run.replica.replica}: leaves unsaved, as {why}")

    def to_load(self, given: str | None) -> Path:
        """The newest by default. Later saves go on from the highest number."""
        if numbers := self._numbers():
            self._project.iteration = max(self._project.iteration, numbers[-1] + 1)
        elif given is None:
            raise UsageError("load_state was given no directory, and has found no checkpoint")
        return self._numbered(numbers[-1]) if given is None else Path(given).expanduser()

    def _write(self, run: Run, directory: Path, write: Write) -> None:
        """Scripts often save on the main process alone, which only a sharded model forbids."""
        project, sharded = self._project, self._accelerator.is_fsdp2
        if self._accelerator.process_index and not sharded:
            return
        automatic, number = project.automatic_checkpoint_naming, project.iteration
        project.automatic_checkpoint_naming = False
        try:
            _run_directory.save(run, directory, lambda to: write(str(to)), together=sharded)
        finally:
            project.automatic_checkpoint_naming, project.iteration = automatic, number

    def _numbered(self, number: int) -> Path:
        if self._project.project_dir is None:
            raise UsageError("automatic_checkpoint_naming needs a project_dir")
        return Path(self._project.project_dir, "checkpoints", f"checkpoint_{number}")

    def _numbers(self) -> list[int]:
        """Those on the disk, in rising order."""
        if not self._project.automatic_checkpoint_naming:
            return []
        names = (entry.name for entry in self._numbered(0).parent.glob("checkpoint_*"))
        return sorted(int(found[1]) for n in names if (found := re.fullmatch(r"\D+_(\d+)", n)))
