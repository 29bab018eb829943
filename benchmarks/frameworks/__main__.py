"""Times a step with no fault under each adapter, and under the framework's own DDP.

`scripts/acceptance frameworks` runs it, and it exits with 1 if a ratio is above the target.
"""

import argparse
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from frameworks import accelerate_steps, lightning_steps, transformers_steps

FRAMEWORKS = {
    "Trainer": transformers_steps.train,
    "Accelerate": accelerate_steps.train,
    "Lightning": lightning_steps.train,
}
REPLICAS = 2
BATCH_SIZE = 8
LENGTH = 64
WARM_UP = 4
TARGET = 1.05


def make_model() -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"vocab_size": 2048, "n_positions": LENGTH, "n_embd": 256, "n_layer": 4, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config.from_dict({**sizes, "bos_token_id": 0, "eos_token_id": 0}))


def work(
    framework: str, steps: int, env: dict[str, str], results: "SimpleQueue[list[float]]"
) -> None:
    os.environ.update(env)
    torch.set_num_threads(1)
    rows = (steps * REPLICAS * BATCH_SIZE, LENGTH)
    tokens = torch.randint(2048, rows, generator=torch.Generator().manual_seed(0))
    dataset: Any = [{"input_ids": row, "labels": row} for row in tokens]
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        lightship = "LIGHTSHIP_JOB" in env
        train = FRAMEWORKS[framework]
        train(
            lightship,
            steps,
            make_model,
            dataset,
            BATCH_SIZE,
            REPLICAS,
            lambda: ends.append(time.perf_counter()),
        )
    results.put([later - earlier for earlier, later in pairwise(ends[WARM_UP:])])


def step_times(framework: str, steps: int, job: dict[str, str]) -> list[float]:
    """Without the variables of a `job`, the processes are the ranks of a DDP world."""
    context = multiprocessing.get_context("fork")  # It saves the imports.
    results: SimpleQueue[list[float]] = context.SimpleQueue()
    port, workers = free_port(), []
    for index in range(REPLICAS):
        rank, size = ("0", "1") if job else (str(index), str(REPLICAS))
        env = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port() if job else port}
        env |= {"GROUP_RANK": "0", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **job}
        workers.append(context.Process(target=work, args=(framework, steps, env, results)))
        workers[-1].start()
    for worker in workers:
        worker.join()
    if any(worker.exitcode for worker in workers):
        sys.exit(f"a process of {framework} has failed")
    return results.get()


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the lightship program")
    parser.add_argument("--only", choices=FRAMEWORKS, action="append")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    command = [arguments.binary, "lighthouse", "--listen=127.0.0.1:0", "--http=off"]
    command += ["--store=memory:", "--log-level=off"]
    rows, worst = [], 0.0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as lighthouse:
        try:
            address = next(s for s in lighthouse.stdout or () if "listening on" in s).split()[-1]
            for framework in arguments.only or FRAMEWORKS:
                stock, ours = [], []
                # The two take turns, so that a slow spell of the machine falls on both.
                for turn in range(arguments.rounds):
                    job = {"LIGHTSHIP_ADDRESS": address, "LIGHTSHIP_JOB": f"{framework}-{turn}"}
                    job["LIGHTSHIP_MIN_REPLICAS"] = str(REPLICAS)
                    stock += step_times(framework, arguments.steps, {})
                    ours += step_times(framework, arguments.steps, job)
                theirs, mine = statistics.median(stock), statistics.median(ours)
                worst = max(worst, mine / theirs)
                rows.append(
                    f"| {framework} | {theirs * 1e3:.0f} ms | {mine * 1e3:.0f} ms "
                    f"| {mine / theirs:.2f} |"
                )
        finally:
            lighthouse.kill()
    print("| | Its own DDP | Lightship | Ratio |", "|---|--:|--:|--:|", *rows, sep="\n")
    sys.exit(worst > TARGET)


if __name__ == "__main__":
    main()
