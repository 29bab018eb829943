"""The program that torchrun runs: stock DDP, which saves at intervals and resumes at its start."""

import itertools
import json
import math
import os
import pickle
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from compare.processes import hang_on_signal
from compare.tasks import Recipe, Task
from compare.timeline import Record

# Gloo's default is 30 minutes. This is what torchft gets.
TIMEOUT = timedelta(seconds=10)


class Settings(NamedTuple):
    recipe: Recipe
    fault_every: float  # The seconds between faults that the checkpoints are timed for.
    cores: list[int]  # One for each rank, or none if the ranks share all.


def _save(task: Task, step: int, path: Path) -> None:
    with path.with_suffix(".new").open("wb") as file:
        torch.save((step, task.save()), file)
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".new").replace(path)


def best_interval(saving: float, fault_every: float) -> float:
    """Young's interval, at which saving costs as much as the steps that faults undo."""
    return math.sqrt(2 * saving * fault_every)


def main(folder: Path) -> None:
    settings: Settings = pickle.loads((folder / "settings").read_bytes())
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if settings.cores:
        os.sched_setaffinity(0, [settings.cores[rank]])
    hang_on_signal()
    checkpoint = folder / "checkpoint"
    task = settings.recipe.build(int(checkpoint.exists()))
    done, due = 0, 0.0
    if checkpoint.exists():
        done, saved = torch.load(checkpoint, mmap=True)
        task.load(saved)
        task.check_ballast()
        # The state is saved already, so the next checkpoint is a whole interval away.
        due = float((folder / "interval").read_text())
    dist.init_process_group("gloo", timeout=TIMEOUT)
    module = torch.nn.parallel.DistributedDataParallel(task.model)
    due += time.monotonic()
    with (folder / "records").open("a", buffering=1) as records:
        for step in itertools.count(done):
            saving = 0.0
            if rank == 0 and (start := time.monotonic()) >= due:
                _save(task, step, checkpoint)
                saving = time.monotonic() - start
                interval = best_interval(saving, settings.fault_every)
                (folder / "interval.new").write_text(str(interval))
                (folder / "interval.new").replace(folder / "interval")
                due = time.monotonic() + interval
            task.optimizer.zero_grad()
            loss = task.compute(module, step * ranks + rank)
            task.optimizer.step()
            record = Record(time.monotonic(), step + 1, rank, os.getpid(), loss, saving)
            records.write(json.dumps(record) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
