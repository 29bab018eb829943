"""Usage: plain_trainer.py [SECONDS_TO_SAVE]

It saves only when its loop ends, so a drain that goes wrong loses steps. Like the README's loops,
it exits with 0 after a drain.
"""

import json
import sys
import time
import uuid
from pathlib import Path

import numpy as np

import lightship
import model
import records

weight = np.zeros(1)
with lightship.Manager(global_batches=model.GLOBAL_BATCHES) as manager:
    manager.register_state("weight", weight)
    if checkpoint := max(Path().glob("step-*"), default=None):
        weight[0], position = json.loads(checkpoint.read_text())
        manager.load_state_dict(position)

    while manager.start_step(records.last_step()):
        targets = [model.target(batch, manager.rank) for batch in manager.batches()]
        gradient = sum((weight - target for target in targets), np.zeros(1))
        time.sleep(0.2)
        manager.replica_group.allreduce(gradient, op="avg").wait()
        manager.allreduce(gradient).wait()
        if manager.should_commit():
            weight -= model.RATE * gradient / model.GLOBAL_BATCHES
            records.write(manager, "commit", weight=weight[0])

    if manager.is_primary and manager.rank == 0:
        time.sleep(float(sys.argv[1]) if sys.argv[1:] else 0)
        partial = Path(f"checkpoint.{uuid.uuid4()}")
        partial.write_text(json.dumps([weight[0], manager.state_dict()]))
        # Replicas that are drained a step apart may both be saving.
        partial.replace(f"step-{manager.step:09}")
        records.write(manager, "save")
    records.write(manager, manager.outcome)
