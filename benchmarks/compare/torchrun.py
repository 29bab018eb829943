"""A job under torchrun, which restarts every worker from a checkpoint when one fails."""

import contextlib
import json
import os
import pickle
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from compare import timeline
from compare.checkpointed import Settings, best_interval
from compare.processes import BINARIES, PATIENCE
from compare.tasks import Sleeping
from compare.timeline import Record

NAME = "torchrun"
FAULT_EVERY = 30.0
SEED = 1


class Job:
    def __init__(self, agent: subprocess.Popen[bytes], records: IO[str], ranks: int) -> None:
        self._agent = agent
        self._file = records
        self._ranks = ranks
        self._unfinished = ""
        self._records: list[Record] = []

    def records(self, rank: int | None = None) -> list[Record]:
        if self._agent.poll() is not None:
            raise RuntimeError(f"torchrun has ended; see {os.environ['BENCHMARK_LOG']}")
        *lines, self._unfinished = (self._unfinished + self._file.read()).split("\n")
        self._records += [Record(*json.loads(line)) for line in lines]
        return [record for record in self._records if rank in (None, record.rank)]

    def wait_for(self, condition: Callable[[list[Record]], object], rank: int = 0) -> None:
        deadline = time.monotonic() + PATIENCE
        while not condition(self.records(rank)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"torchrun is stuck; see {os.environ['BENCHMARK_LOG']}")
            time.sleep(0.05)

    def settle(self, steps: int) -> None:
        for rank in range(self._ranks):
            self.wait_for(lambda records: len(records) >= steps, rank)

    def strike(self, rank: int, fault: signal.Signals) -> None:
        """Signals the process that took that rank's latest step, which must be running."""
        os.kill(self.records(rank)[-1].pid, fault)

    def cost(self, usual: float) -> timeline.Cost:
        """Waits out the restart after a strike, and returns what the first rank lost."""
        last = self.records(0)[-1]
        self.wait_for(lambda records: timeline.restart_cost(records, last, usual))
        cost = timeline.restart_cost(self.records(0), last, usual)
        assert cost is not None
        return cost

    def await_checkpoint(self) -> None:
        since = len(self.records(0))
        self.wait_for(lambda records: any(record.saving for record in records[since:]))

    def checkpoints(self) -> dict[str, float]:
        """The median seconds that one takes, and the interval that follows from that."""
        saving = statistics.median(record.saving for record in self.records() if record.saving)
        return {"saving": saving, "interval": best_interval(saving, FAULT_EVERY)}


@contextlib.contextmanager
def running(settings: Settings, ranks: int) -> Iterator[Job]:
    # Beside the build, because /tmp may be in memory, where a flush costs nothing.
    with tempfile.TemporaryDirectory(dir=BINARIES.parent) as folder:
        Path(folder, "settings").write_bytes(pickle.dumps(settings))
        Path(folder, "records").touch()
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += [f"--nproc-per-node={ranks}", "--max-restarts=1000"]
        command += ["--module", "compare.checkpointed", folder]
        # With the agent's store, restarted workers can read the addresses of the dead ones.
        environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        with (
            open(os.environ["BENCHMARK_LOG"], "a") as log,
            Path(folder, "records").open() as records,
            subprocess.Popen(command, env=environment, stdout=log, stderr=log) as agent,
        ):
            try:
                yield Job(agent, records, ranks)
            finally:
                agent.terminate()  # It ends its workers, which SIGKILL would leave behind.


def strike(recipe: Sleeping, ranks: int, fault: signal.Signals, count: int) -> dict[str, Any]:
    """Strikes a worker that many times, at moments spread evenly between two checkpoints."""
    schedule = random.Random(SEED)
    costs = []
    with running(Settings(recipe, FAULT_EVERY, []), ranks) as job:
        job.settle(25)
        usual = timeline.step_seconds(job.records(0)[-20:])
        for number in range(count):
            job.await_checkpoint()
            time.sleep((number + 0.5) / count * job.checkpoints()["interval"])
            job.strike(schedule.randrange(ranks), fault)
            costs.append(job.cost(usual))
        return {
            "lost": [cost.seconds for cost in costs],
            "wasted_batches": ranks * sum(cost.wasted_batches for cost in costs),
            **job.checkpoints(),
        }
