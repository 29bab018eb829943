"""Runs torchtitan's torchft trainer, and starts each replica again when it has been killed.

Ranks fork from this process, which has done the imports, so that a restart takes little CPU.
"""

import gc
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torchft
from torchft.coordination import LighthouseServer

from compare.processes import free_address
from torchft_programs import titan_cpu
from torchft_programs.observer import Observer, after
from torchft_programs.records import REPLICAS

RANKS = 2

_context = multiprocessing.get_context("fork")


def serve_lighthouse(pipe: Connection) -> None:
    # These are the settings of the command in torchft's README.
    server = LighthouseServer(
        bind="127.0.0.1:0", min_replicas=1, quorum_tick_ms=100, join_timeout_ms=10_000
    )
    pipe.send(server.address())
    signal.pause()


def mend_heals() -> None:
    """Lets torchft save a donor's state, which it does on only some ranks, and on a thread."""
    from torchtitan.models import llama3

    # With one weight for Q, K and V, the model's `state_dict` runs collectives.
    fused = llama3.make_gqa_config
    llama3.make_gqa_config = lambda **keywords: fused(**keywords | {"fuse_qkv": False})
    # Nor may it run beside the forward pass, in which FSDP gathers and frees the weights.
    after(torchft.Manager, "start_quorum", lambda manager, _: manager.wait_quorum())


def train(config: Any, replica: int, rank: int, master: str) -> None:
    # Like a machine, a replica has cores of its own, and gains none when the other one dies.
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[replica::REPLICAS] or cores)
    host, port = master.split(":")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(RANKS), MASTER_ADDR=host, MASTER_PORT=port)
    config.fault_tolerance.replica_id = replica
    observer = Observer(replica, rank)
    trainer = titan_cpu.build_trainer(config)
    observer.counter = lambda: trainer.step
    observer.on_last_step = lambda step: setattr(trainer.config.training, "steps", step)
    trainer.train()
    trainer.close()
    observer.finish()


def start(config: Any, replica: int) -> list[BaseProcess]:
    config.debug.seed += 1  # Each start has weights of its own, which only a heal can make equal.
    master = free_address()
    ranks: list[BaseProcess] = [
        _context.Process(target=train, args=(config, replica, rank, master), daemon=True)
        for rank in range(RANKS)
    ]
    for rank in ranks:
        rank.start()
    return ranks


def main() -> None:
    titan_cpu.adapt()
    from torchtitan.tools.logging import init_logger

    from torchft_programs.titan_config import make_config

    init_logger()
    if "--mend" in sys.argv:
        mend_heals()
    config = make_config(RANKS)
    gc.freeze()

    ours, theirs = _context.Pipe()
    _context.Process(target=serve_lighthouse, args=(theirs,), daemon=True).start()
    theirs.close()
    os.environ["TORCHFT_LIGHTHOUSE"] = ours.recv()

    running = {replica: start(config, replica) for replica in range(REPLICAS)}
    while running:
        ended = wait([rank.sentinel for ranks in running.values() for rank in ranks])
        for replica, ranks in list(running.items()):
            if any(rank.sentinel in ended for rank in ranks):
                for rank in ranks:
                    rank.join()
                statuses = [rank.exitcode for rank in running.pop(replica)]
                if -signal.SIGKILL in statuses:
                    running[replica] = start(config, replica)
                elif any(statuses):
                    sys.exit(f"the ranks of replica {replica} ended with {statuses}")


if __name__ == "__main__":
    main()
