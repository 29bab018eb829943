"""What vetoes, kills and rejoins cost a survivor, and whether they leak. Three replicas.

Replica b vetoes, and c kills itself, after which the launcher starts it again.
"""

import itertools
import os
import signal
import statistics
import time

import torch

from gpu import common
from lightship.torch import Replica

KILLS = 3 if common.REAL else 1
# Each round of faults begins when all three have committed this many steps together.
STEADY = 12 if common.REAL else 4


def resources() -> dict[str, float]:
    free, total = torch.cuda.mem_get_info() if common.REAL else (0, 0)
    return {
        "open files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "MiB of the GPU": (total - free) / 2**20,
    }


def main() -> None:
    model = common.Transformer(128, 2)
    optimizer, batch = model.optimizer(), common.tokens(4, 256)
    model(batch).backward()  # A first pass loads kernels, which is no cost of a join.
    killed = common.SCRATCH / "killed"
    intervals: dict[str, list[float]] = {"usual": [], "veto": [], "kill": [], "join": []}
    held = []
    with Replica(model, optimizer, min_replicas=2) as replica:
        together, members, last, refused = 0, 0, time.perf_counter(), False
        for _ in itertools.count():
            kills = len(killed.read_text()) if killed.exists() else 0
            if together == STEADY - 1 and not refused:
                held.append(resources())
                if kills == KILLS:
                    break
            if together == STEADY + 2 and common.REPLICA == "c":
                killed.write_text("x" * (kills + 1))
                os.kill(os.getpid(), signal.SIGKILL)
            replica.start_step()
            optimizer.zero_grad()
            if together == STEADY and common.REPLICA == "b" and not refused:
                replica.report_error("as for a bad batch")
            for _ in replica.batches():
                model(batch).backward()
            if not replica.commit():
                refused = True
                continue
            optimizer.step()
            size, took = replica.process_group.size, common.now() - last
            kind = "kill" if size < members else "join" if size > members else "usual"
            if held:
                intervals["veto" if refused and kind == "usual" else kind].append(1000 * took)
            together = together + 1 if size == 3 else 0
            members, last, refused = size, last + took, False
        replica.finish()
    if common.REPLICA == "a":
        for kind, times in intervals.items():
            common.report(f"from commit to commit, {kind}", statistics.median(times), "ms")
        for name, first in held[1].items():
            common.report(f"growth after the first rejoin, {name}", held[-1][name] - first, "")


if __name__ == "__main__":
    main()
