"""torchtitan's Llama 3 under Replica, beside its own loop. scripts/acceptance runs this file.

torchtitan builds, parallelises and initialises the model, and brings the loss, the optimizer and
the schedule. Only what needs a GPU or a download is replaced.
"""

import itertools
import sys
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import default_collate

from cluster import wait
from harness import ROOT
from lightship.torch import Loader, Replica
from trainer import emit, pause
from training import die, join_ranks, me, report_commit, scratch

STEPS, BATCHES, BATCH_SIZE, LENGTH, DP, TP = 10, 2, 4, 32, 2, 2


def samples():
    generator = torch.Generator().manual_seed(0)
    text = torch.randint(64, (STEPS * BATCHES * BATCH_SIZE, LENGTH + 1), generator=generator)
    ignored = torch.rand(len(text), LENGTH, generator=generator) < 0.3
    pairs = zip(text[:, :-1], text[:, 1:].masked_fill(ignored, -100), strict=True)
    return [({"input": x, "positions": torch.arange(LENGTH)}, y) for x, y in pairs]


def make_trainer(backend, seed):
    join_ranks()
    sys.path.append(str(ROOT / "benchmarks"))
    from torchft_programs import titan_cpu

    titan_cpu.adapt()
    from torchtitan.config import Configurable
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    class Unused(Configurable):
        @dataclass(kw_only=True, slots=True)
        class Config(Configurable.Config):
            pass

        def __init__(self, *_, **__):
            pass

    config = llama3_debugmodel()
    config.tokenizer, config.dataloader = Unused.Config(), Unused.Config()
    config.dump_folder = str(scratch() / "torchtitan")
    config.debug.seed = seed
    config.parallelism.spmd_backend = backend
    config.parallelism.tensor_parallel_degree = TP
    config.parallelism.data_parallel_shard_degree = DP
    training = config.training
    training.steps, training.seq_len = STEPS, LENGTH
    training.local_batch_size, training.global_batch_size = BATCH_SIZE // DP, BATCHES * BATCH_SIZE
    return titan_cpu.build_trainer(config)


def stock(backend):
    trainer = make_trainer(backend, seed=0)
    trainer.metrics_processor.log = lambda step, _, __, norm, **___: emit("commit", norm=norm)
    slices = list(itertools.batched(samples(), BATCH_SIZE // DP))
    own = slices[trainer.parallel_dims.get_mesh("batch").get_local_rank() :: DP]
    batches = map(default_collate, own)
    for trainer.step in range(1, STEPS + 1):
        trainer.train_step(batches)


def with_replica(backend, rejoins=False):
    trainer = make_trainer(backend, seed=int(rejoins))
    optimizers, schedulers = trainer.optimizers, trainer.lr_schedulers
    with Replica(
        trainer.model_parts,
        optimizers.optimizers,
        state={f"scheduler{n}": each for n, each in enumerate(schedulers.schedulers)},
        global_batches=BATCHES,
        audit_every=1,
        heal="rolling",
    ) as replica:
        loader = Loader(replica, samples(), BATCH_SIZE, shuffle=False)
        if not rejoins:
            pause("built")
        for step in replica.steps(STEPS):
            optimizers.zero_grad()
            for inputs, labels in loader:
                trainer.forward_backward_step(
                    input_dict=inputs, labels=labels, global_valid_tokens=torch.tensor(1)
                )
                replica.add_weight((labels != -100).sum())
            if step == 2 and me() == 1:
                die()
            if replica.commit():
                norm = replica.clip_grad_norm_(trainer.config.training.max_norm)
                optimizers.step()
                schedulers.step()
                report_commit(replica, norm=norm)
                if step == 2 and replica.rank == 0:
                    pause()


@pytest.mark.parametrize("backend", ["spmd_types", "partial_dtensor", "full_dtensor"])
def test_the_norms_are_those_of_the_stock_loop_through_a_kill_and_a_heal(new_cluster, backend):
    (reference,) = new_cluster().run(stock, 1, DP * TP, backend=backend)
    expected = [commit["norm"] for commit in reference.events()]
    assert len(expected) == STEPS

    cluster = new_cluster(straggler_timeout="5m")
    survivor, victim = cluster.start_all(with_replica, 2, DP * TP, backend=backend)
    for rank in [rank for rank in (*survivor, *victim) if rank.wait_for("built")]:
        rank.resume()
    victim.died()
    survivor[0].wait_for("paused")
    joiner = cluster.start(with_replica, 1, DP * TP, backend=backend, rejoins=True)
    joiner[0].wait_for_text("waiting for the next commit")
    survivor[0].resume()
    wait([survivor, joiner])
    assert victim.events(replicas=2) and joiner.events(contributing=True)
    assert [commit["step"] for commit in survivor.events()] == list(range(1, STEPS + 1))
    assert "does not know has stepped" not in survivor[0].output
    commits = [commit for rank in (*survivor, *victim, *joiner) for commit in rank.events("commit")]
    worst = max(abs(commit["norm"] / expected[commit["step"] - 1] - 1) for commit in commits)
    print(f"\n{backend}: norms from {expected[0]:.4f} to {expected[-1]:.4f}, off by {worst:.1e}")
    assert worst < 1e-4
