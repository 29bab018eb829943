"""Usage: plain.py STEPS CHECKPOINT_FOLDER

Trains NumPy arrays with a Manager.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

import lightship

steps, folder = int(sys.argv[1]), Path(sys.argv[2])
weights = np.zeros(3)
optimizer = {"velocity": np.zeros(3)}

with lightship.Manager(global_batches=6, audit_every=5) as manager:
    manager.register_state("weights", weights)
    manager.register_state("optimizer", save=optimizer.copy, load=optimizer.update)
    if (folder / "checkpoint.json").exists():
        progress, weights[:], optimizer["velocity"][:] = json.loads(
            (folder / "checkpoint.json").read_text()
        )
        manager.load_state_dict(progress)

    for _ in manager.steps(steps):
        gradient = np.zeros(3)
        for batch in manager.batches():
            i = batch % 50
            x = np.array([np.sin(i), np.cos(2 * i), 1])
            gradient += (weights @ x - np.cos(3 * i)) * x
        manager.allreduce(gradient, op="sum").wait()
        if not manager.should_commit():
            continue
        optimizer["velocity"] = 0.5 * optimizer["velocity"] + gradient / 6
        weights -= 0.1 * optimizer["velocity"]
        sys.stdout.write(f"step {manager.step} {' '.join(map(str, weights))}\n")
        sys.stdout.flush()
        if manager.is_primary and manager.step % 10 == 0:
            saved = [manager.state_dict(), weights.tolist(), optimizer["velocity"].tolist()]
            folder.mkdir(exist_ok=True)
            (folder / "new").write_text(json.dumps(saved))
            (folder / "new").replace(folder / "checkpoint.json")
        time.sleep(0.02)
