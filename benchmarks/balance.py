"""Measures how soon a slow replica is named, and what balance="speed" wins back.

`scripts/acceptance balance` runs it, and it exits with 1 if a target is missed. Four real
trainers sleep through their batches, and one takes three times as long as the rest.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time

import numpy as np

import lightship

BATCHES = 40
BATCH_SECONDS = {"a": 0.02, "b": 0.02, "c": 0.02, "d": 0.06}
STEPS = 120
SETTLED = 20  # The rate is taken from this step on.


def train(jitter: float) -> None:
    gradient = np.ones(1000, np.float32)
    ends = []
    with lightship.Manager(min_replicas=len(BATCH_SECONDS), global_batches=BATCHES) as manager:
        noise = random.Random(manager.replica)
        for _ in manager.steps(STEPS):
            seconds = len(manager.batches()) * BATCH_SECONDS[manager.replica]
            time.sleep(seconds * noise.uniform(1 - jitter, 1 + jitter))
            manager.allreduce(gradient, "avg").wait()
            if manager.should_commit():
                ends.append(time.monotonic())
    print(BATCHES * (len(ends) - 1 - SETTLED) / (ends[-1] - ends[SETTLED]))


def measure(binary: str, balance: str, jitter: float) -> bool:
    """Prints a row of the table, and returns whether it meets the targets."""
    command = [binary, "lighthouse", "--listen=127.0.0.1:0", "--http=off", "--store=memory:"]
    command.append("--log-level=off")
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True)]
    try:
        address = next(s for s in processes[0].stdout or () if "listening on" in s).split()[-1]
        env = os.environ | {"LIGHTSHIP_ADDRESS": address, "LIGHTSHIP_BALANCE": balance}
        for name in BATCH_SECONDS:
            command = [sys.executable, __file__, binary, f"--train={jitter}"]
            own = env | {"LIGHTSHIP_REPLICA": name}
            processes.append(subprocess.Popen(command, env=own, stdout=subprocess.PIPE, text=True))
        rate = min(float(trainer.communicate()[0]) for trainer in processes[1:])
        lines = subprocess.check_output([binary, "events", "--json"], env=env).splitlines()
    finally:
        for process in processes:
            process.kill()
            process.wait()
    events = [json.loads(line) for line in lines]
    slow = [(e["replica"], int(e["step"])) for e in events if e["kind"] == "KIND_SLOW"]
    named = [f"{replica} at step {step}" for replica, step in slow]
    changes = sum(e["kind"] == "KIND_QUORUM" and e["step"] != "0" for e in events)
    share = rate / sum(1 / seconds for seconds in BATCH_SECONDS.values())
    print(
        f"| {balance} | {jitter:.0%} | {', '.join(named)} | {changes} | {share:.1%} |", flush=True
    )
    named_in_time = len(slow) == 1 and slow[0][0] == "d" and slow[0][1] <= 10
    # With jitter every step waits for its unluckiest replica, which no sharing can help.
    return named_in_time and (balance == "even" or jitter > 0 or share >= 0.9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the lightship program")
    parser.add_argument("--train", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train is not None:
        return train(arguments.train)
    print("| `balance` | Jitter | Named | Changes of shares | Of the summed speeds |")
    print("|---|--:|---|--:|--:|")
    met = [measure(arguments.binary, *row) for row in (("even", 0), ("speed", 0), ("speed", 0.2))]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
