"""The files in a job's directory through which its trainers and the test talk."""

import json
import os
import socket
from pathlib import Path
from types import SimpleNamespace


def write(manager, event, **fields):
    node, run = socket.gethostname(), int(os.environ.get("SLURM_RESTART_COUNT", 0))
    record = {"event": event, "node": node, "run": run, **fields}
    for name in ["replica", "rank", "step", "epoch", "is_primary"]:
        record[name] = getattr(manager, name)
    with open(f"{node}-{run}-{os.getpid()}.records", "a") as file:
        file.write(json.dumps(record) + "\n")


def read(directory, event):
    lines = [
        line for file in directory.glob("*.records") for line in file.read_text().split("\n")[:-1]
    ]
    records = [SimpleNamespace(**json.loads(line)) for line in lines]
    return sorted((r for r in records if r.event == event), key=lambda r: (r.run, r.step))


def set_last_step(directory, step):
    (directory / "last-step.new").write_text(str(step))
    (directory / "last-step.new").replace(directory / "last-step")


def last_step():
    return int(Path("last-step").read_text())
