"""Measures how long a checkpoint stalls a job, written synchronously and in the background.

`scripts/acceptance checkpoints` runs it. It exits with 1 if on an object store a background save
stalls the job for more than a fifth of a synchronous one. Two real replicas train with AdamW, and
the one that does not save reports how much longer than usual it waited for the step after a save.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import threading
import time
import uuid

import fsspec  # type: ignore[import-untyped]
import torch

from lightship.torch import Checkpoints, Replica

LAYERS = 48
WIDTH = 1024
SAVES = 4
TARGET = 0.2


def train(directory: str, background: bool, every: int) -> None:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    # One update fills the optimizer's state. From then on only the last layer trains, which keeps
    # the steps short and even, so that a stall stands out.
    model(torch.randn(2, WIDTH)).square().mean().backward()
    optimizer.step()
    model[:-1].requires_grad_(False)
    saving = Checkpoints(directory, every=every, keep=2, background=background)
    took = {}
    with Replica(model, optimizer, checkpoints=saving, min_replicas=2) as replica:
        last = time.monotonic()
        for step in replica.steps(SAVES * every + 1):
            optimizer.zero_grad()
            for _ in replica.batches():
                layers[-1](torch.randn(2, WIDTH)).square().mean().backward()
            if replica.commit():
                optimizer.step()
            took[step] = time.monotonic() - last
            # This stands for the many steps in which a real job's save would end.
            for thread in threading.enumerate() if step % every == every - 3 else ():
                if thread.name == "lightship-checkpoint":
                    thread.join()
            last = time.monotonic()
        if not replica.is_primary:
            usual = statistics.median(took.values())
            print(json.dumps([took[every * (save + 1)] - usual for save in range(SAVES)]))


def measure(binary: str, directory: str, background: bool) -> list[float]:
    """The stall of each save, in seconds."""
    command = [binary, "lighthouse", "--listen=127.0.0.1:0", "--http=off", "--store=memory:"]
    processes = [subprocess.Popen([*command, "--log-level=off"], stdout=subprocess.PIPE, text=True)]
    directory = f"{directory}/{uuid.uuid4().hex[:8]}"
    try:
        address = next(s for s in processes[0].stdout or () if "listening on" in s).split()[-1]
        env = os.environ | {"LIGHTSHIP_ADDRESS": address, "LIGHTSHIP_STRAGGLER_TIMEOUT": "600"}
        command = [sys.executable, __file__, binary, directory, f"--train={background:d}"]
        for name in "ab":
            own = env | {
                "LIGHTSHIP_REPLICA": name,
                "OMP_NUM_THREADS": "1",
                "LIGHTSHIP_LOG_LEVEL": "warn",
            }
            processes.append(subprocess.Popen(command, env=own, stdout=subprocess.PIPE, text=True))
        output = "".join(trainer.communicate()[0] for trainer in processes[1:])
        if any(trainer.returncode for trainer in processes[1:]):
            sys.exit("a trainer failed")
    finally:
        for process in processes:
            process.kill()
            process.wait()
    filesystem, path = fsspec.core.url_to_fs(directory)
    filesystem.rm(path, recursive=True)
    stalls: list[float] = json.loads(output)
    return stalls


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the lightship program")
    parser.add_argument("directories", nargs="+", help="paths or URLs under which to save")
    parser.add_argument("--train", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train is not None:
        train(arguments.directories[0], bool(arguments.train), every=10)
        return 0
    megabytes = 3 * 4 * LAYERS * WIDTH * (WIDTH + 1) / 1e6
    print(f"{megabytes:.0f} MB of state, {SAVES} saves, load average {os.getloadavg()[0]:.1f}\n")
    print("| Storage | Synchronous, median | Background, first | Later, median | Worst share |")
    print("|---|---|---|---|---|")
    met = True
    for directory in arguments.directories:
        synchronous = statistics.median(measure(arguments.binary, directory, False))
        first, *later = measure(arguments.binary, directory, True)
        share = max(first, *later) / synchronous
        print(
            f"| {directory} | {synchronous:.2f} s | {first:.2f} s | "
            f"{statistics.median(later):.2f} s | {share:.0%} |",
            flush=True,
        )
        met &= share <= TARGET or "://" not in directory
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
