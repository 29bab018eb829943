"""Where `save_state` writes and `load_state` reads, under Accelerate's automatic naming."""

import re
import shutil
from pathlib import Path

from accelerate.utils import ProjectConfiguration

from lightship._errors import UsageError


def numbered(project: ProjectConfiguration, number: int) -> Path:
    if project.project_dir is None:
        raise UsageError("automatic_checkpoint_naming needs a project_dir")
    return Path(project.project_dir, "checkpoints", f"checkpoint_{number}")


def numbers(project: ProjectConfiguration) -> list[int]:
    """Those on the disk, in rising order. A save that is under way has another name."""
    names = (entry.name for entry in numbered(project, 0).parent.glob("checkpoint_*"))
    return sorted(int(found[1]) for name in names if (found := re.fullmatch(r"\D+_(\d+)", name)))


def remove_oldest(project: ProjectConfiguration) -> None:
    for number in numbers(project)[: -project.total_limit] if project.total_limit else ():
        shutil.rmtree(numbered(project, number), ignore_errors=True)
