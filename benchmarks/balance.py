"""Measures how soon a slow replica is named, and what balance="speed" wins back.

    PYTHONPATH=client/python python benchmarks/balance.py build/bin/lightship

Four real trainers sleep through their batches, and one takes three times as long as the rest.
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


def measure(binary: str, balance: str, jitter: float) -> str:
    command = [binary, "lighthouse", "--listen=127.0.0.1:0", "--http=off", "--store=memory:"]
    processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True)]
    try:
        address = next(s for s in processes[0].stderr or () if "listening on" in s).split()[-1]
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
    named = [f"{e['replica']} at step {e['step']}" for e in events if e["kind"] == "KIND_SLOW"]
    changes = sum(e["kind"] == "KIND_QUORUM" and e["step"] != "0" for e in events)
    share = rate / sum(1 / seconds for seconds in BATCH_SECONDS.values())
    return f"| {balance} | {jitter:.0%} | {', '.join(named)} | {changes} | {share:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the lightship program")
    parser.add_argument("--train", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train is not None:
        return train(arguments.train)
    print("| `balance` | Jitter | Named | Changes of shares | Of the summed speeds |")
    print("|---|--:|---|--:|--:|")
    for balance, jitter in ("even", 0.0), ("speed", 0.0), ("speed", 0.2):
        print(measure(arguments.binary, balance, jitter), flush=True)
    return None


if __name__ == "__main__":
    main()
