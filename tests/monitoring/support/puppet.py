"""Trainers: one that does as it is told through a file, and one that times its votes."""

import contextlib
import os
import time

from trainer import emit, pause


def train(cue_file, size, step_time):
    import numpy as np

    import lightship

    def cued(word):
        """True if the file holds `word`. It is then used up, unless it ends in "always"."""
        with contextlib.suppress(FileNotFoundError), open(cue_file) as file:
            if file.read() == word:
                if not word.endswith("always"):
                    os.remove(cue_file)
                return True
        return False

    def reach(point):
        if cued(f"pause {point}"):
            pause()

    # No two processes start alike, so a heal moves all the weights.
    weights = np.full(size, os.getpid(), dtype=np.float32)
    with lightship.Manager() as manager:
        manager.register_state("weights", weights)
        manager.register_state("note", save=lambda: 0, load=lambda _: reach("healing"))
        reach("connected")
        for step in manager.steps():
            manager.allreduce(np.ones(1, dtype=np.float32)).wait()
            manager.allreduce(np.ones(2, dtype=np.float32)).wait()
            time.sleep(step_time)
            reach("computing")
            finish = np.array([cued("finish")], dtype=np.float32)
            manager.allreduce(finish).wait()
            manager.record("loss", 2.3 / (1 + step / 50))
            if cued("record once"):
                manager.record('val "ü"', 0.25)
            if cued("veto") or cued("veto always"):
                manager.report_error("the loss is NaN")
            if cued("late always"):
                time.sleep(0.05)
            reach("voting")
            if manager.should_commit():
                weights[0] += 2 if cued("diverge") else 1
                emit("committed", step=step, members=manager.num_participants)
                if finish[0]:
                    manager.finish()
                    break
            else:
                emit("aborted", why=manager.last_error)
            reach("between")
    emit("left", outcome=manager.outcome)


def time_steps():
    import lightship

    with lightship.Manager() as manager:
        times = []
        for _ in manager.steps():
            start = time.monotonic()
            manager.should_commit()
            times.append((start, time.monotonic() - start))
            if len(times) == 100:
                emit("times", times=times)
                times = []
            time.sleep(0.002)
