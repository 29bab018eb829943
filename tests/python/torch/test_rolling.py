"""Rolling heals, hot spares, and heals that move only what differs."""

import hashlib
import json
import os
import re
import subprocess
import time

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from cluster import stop
from harness import BINARY, wait_until
from lightship import UsageError
from lightship.torch import Checkpoints, DiLoCo, Replica
from trainer import emit
from training import (
    me,
    report_commit,
    scratch,
    sgd,
    shard,
    small_model,
    until_stopped,
    warnings_of,
    whole,
)

# `scripts/acceptance rolling` slows the loopback link, so that the state takes many steps to move.
SLOW_LINK = "TEST_SLOW_LINK" in os.environ
WIDTH = 256 if SLOW_LINK else 48


class Factored(torch.optim.Optimizer):
    """Adafactor's rule, for shards too. PyTorch's own fails on a DTensor."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for parameter in group["params"]:
            state, square = self.state[parameter], whole(parameter.grad).square()
            for key, axis in (("rows", 1), ("columns", 0)):
                state.setdefault(key, torch.zeros(WIDTH)).lerp_(square.mean(axis), 0.1)
            variance = state["rows"].outer(state["columns"]) / state["rows"].mean().clamp(1e-30)
            update = whole(parameter.grad) / variance.clamp(1e-30).sqrt()
            update /= update.square().mean().sqrt().clamp(1)
            update *= whole(parameter).square().mean().sqrt()
            mine = update.chunk(parameter.device_mesh.size())[parameter.device_mesh.get_rank()]
            parameter.to_local().sub_(mine, alpha=group["lr"])


OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW(p, lr=0.01),
    "SGD": lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9, weight_decay=0.01),
    "Muon": lambda p: torch.optim.Muon(p, lr=0.01),
    "Adafactor": lambda p: (torch.optim.Adafactor if os.environ["WORLD_SIZE"] == "1" else Factored)(
        p
    ),
}


def wide_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)))
    if os.environ["WORLD_SIZE"] == "1":  # As with channels_last, its memory is in another order.
        model[1].weight.data = model[1].weight.data.t()
    return model


def wide_loss(model, batch):
    inputs = torch.randn(4, WIDTH, generator=torch.Generator().manual_seed(batch))
    return (model(inputs) - inputs.sin()).square().mean()


def digest(value):
    if isinstance(value, torch.Tensor):
        value = getattr(value, "to_local", lambda: value)().detach().numpy().tobytes()
    elif isinstance(value, dict):
        value = sorted((str(key), digest(item)) for key, item in value.items())
    elif isinstance(value, list | tuple):
        value = [digest(item) for item in value]
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def assert_whole_states_agree(*replicas):
    for lane in zip(*replicas, strict=True):
        seen = {}
        for event in (event for rank in lane for event in rank.events("commit", whole=True)):
            assert seen.setdefault(event["step"], event["state"]) == event["state"], event


def heal_of(cluster, name):
    """What the lighthouse says of the replica's only heal."""
    where = ["--address", cluster.options["address"], "--job", cluster.options["job"]]

    def heals():
        lines = subprocess.check_output([BINARY, "events", "--json", *where]).splitlines()
        events = map(json.loads, lines)
        return [event["heal"] for event in events if "heal" in event and event["replica"] == name]

    (heal,) = wait_until(heals, "the heal to be listed")
    return heal


def train_with_everything(kind, coupled=False):
    model, average = shard(wide_model(me())), shard(wide_model(100 + me()))
    optimizer = OPTIMIZERS[kind](model.parameters())
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 10))
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=3, growth_factor=1.01)
    follow = swa_utils.get_ema_multi_avg_fn(0.9)
    state = {"scheduler": scheduler, "average": average}
    with Replica(model, optimizer, state=state, scaler=scaler, heal="rolling") as replica:
        for _ in until_stopped(replica):
            is_whole = replica.committed_step() is not None
            optimizer.zero_grad()
            for batch in replica.batches():
                scaler.scale(wide_loss(model, batch)).backward()
            if replica.commit():
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                follow(list(average.parameters()), list(model.parameters()), None)
                if coupled:
                    with torch.no_grad():
                        size = sum(p.abs().mean() for p in model.parameters())
                        for parameter in model.parameters():
                            parameter.div_(size * 4)
                parts = [model, average, optimizer, scheduler, scaler]
                report_commit(
                    replica, whole=is_whole, state=digest([p.state_dict() for p in parts])
                )


def join_rolling(cluster, trainer, ranks=1, **keywords):
    first = cluster.start(trainer, 0, ranks, **keywords)
    first.contributed(step=3)
    second = cluster.start(trainer, 1, ranks, **keywords)
    second.contributed(step=second.contributed()["step"] + 5)
    stop([first, second])
    assert second.events(whole=False)
    assert_whole_states_agree(first, second)
    assert "audit" not in first[0].output
    return second


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "kind", [pytest.param("AdamW", marks=pytest.mark.core), *list(OPTIMIZERS)[1:]]
)
def test_a_rolling_joiner_ends_bit_identical(new_cluster, kind, ranks):
    if not hasattr(torch.optim, kind):
        pytest.skip(f"this PyTorch has no {kind}")
    joiner = join_rolling(new_cluster(audit_every=1), train_with_everything, ranks, kind=kind)
    if SLOW_LINK:
        print(f"{kind}, {ranks} rank(s): rolled for {len(joiner.events(whole=False))} steps")
        # The ranks' own collectives share the link, which makes the steps long.
        assert ranks > 1 or len(joiner.events(whole=False)) >= 5
        if kind in ("AdamW", "SGD"):
            assert "did not stay current" not in joiner[0].output


def test_an_update_that_couples_all_parameters_ends_right(new_cluster):
    cluster = new_cluster(audit_every=1)
    joiner = join_rolling(cluster, train_with_everything, kind="SGD", coupled=True)
    assert not SLOW_LINK or re.search("did not stay current: .*0.weight", joiner[0].output)


def test_a_hot_spare_steps_in_with_the_same_state_and_no_heal(new_cluster):
    cluster = new_cluster(max_replicas=1, spares="hot", audit_every=1)
    first = cluster.start(train_with_everything, 0, kind="AdamW")
    first.contributed(step=3)
    spare = cluster.start(train_with_everything, 1, kind="AdamW")
    healed = spare[0].wait_for("commit", whole=True)["step"]
    spare[0].wait_for("commit", step=healed + 5)
    assert not spare.events(contributing=True)
    first.kill()
    took_over = spare.contributed()["step"]
    stop([spare])
    assert took_over <= first.events()[-1]["step"] + 2
    heal_of(cluster, "r1")
    assert_whole_states_agree(first, spare)


def train_with_a_slow_first_pass(warm_up):
    """The backend stands for a compiler that takes its time."""

    def backend(graph, _):
        emit("compiling", in_job=replica.epoch > 0)
        return graph.forward

    model = wide_model(0)
    model.compile(backend=backend)
    optimizer = sgd(model)
    with Replica(model, optimizer, heal="rolling") as replica:
        if warm_up:
            wide_loss(model, 0).backward()
            optimizer.zero_grad()
        for _ in until_stopped(replica):
            optimizer.zero_grad()
            for batch in replica.batches():
                wide_loss(model, batch).backward()
            if replica.commit():
                optimizer.step()
                report_commit(replica, whole=replica.contributing, state=digest(model.state_dict()))


@pytest.mark.parametrize("warm_up", [True, False])
def test_a_pass_before_the_loop_compiles_while_nobody_waits(cluster, warm_up):
    first = cluster.start(train_with_a_slow_first_pass, 0, warm_up=False)
    first.contributed(step=3)
    second = cluster.start(train_with_a_slow_first_pass, 1, warm_up=warm_up)
    second.contributed(step=second.contributed()["step"] + 2)
    stop([first, second])
    assert {event["in_job"] for event in second.events("compiling")} == {not warm_up}
    assert_whole_states_agree(first, second)
    assert not warnings_of(second)


def train_diloco():
    model = shard(wide_model(me()))
    inner = torch.optim.AdamW(model.parameters(), lr=0.01)
    outer = sgd(model, lr=0.7, momentum=0.9, nesterov=True)
    scheduler = lr_scheduler.ExponentialLR(inner, 0.99)
    with DiLoCo(model, inner, outer, sync_every=3, state={"lr": scheduler}) as diloco:
        for step in diloco.steps():
            (batch,) = diloco.batches()
            assert scheduler.last_epoch == step
            if step % 3 == 0:
                state = digest([model.state_dict(), outer.state_dict()["state"].get(0, {})])
                emit("commit", step=diloco.step, contributing=True, whole=True, state=state)
            inner.zero_grad()
            wide_loss(model, batch).backward()
            inner.step()
            scheduler.step()
            time.sleep(0.005)  # This leaves the processor to the replica that is starting.


@pytest.mark.parametrize("ranks", [1, 2])
def test_diloco_rolls_without_running_the_loop_on_partial_state(new_cluster, ranks):
    cluster = new_cluster(audit_every=1)
    first = cluster.start(train_diloco, 0, ranks)
    first.contributed(step=3)
    second = cluster.start(train_diloco, 1, ranks)
    second.contributed(step=second.contributed()["step"] + 3)
    assert_whole_states_agree(first, second)
    assert heal_of(cluster, "r1")["rolled"]


def test_diloco_refuses_hot_spares():
    model = small_model()
    with pytest.raises(UsageError, match="spares, when each replica has inner state"):
        DiLoCo(model, sgd(model), sgd(model), sync_every=2, spares="hot")


def train_an_adapter():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1024, 1024).requires_grad_(False), nn.Linear(1024, 1))
    optimizer = sgd(model[1], lr=0.001)
    with Replica(
        model, optimizer, checkpoints=Checkpoints(scratch() / "ck", every=9999)
    ) as replica:
        for _ in until_stopped(replica):
            optimizer.zero_grad()
            for _ in replica.batches():
                model(torch.ones(1024)).square().sum().backward()
            if replica.commit():
                optimizer.step()
                report_commit(replica, whole=replica.contributing, state=digest(model[1].weight))


@pytest.mark.parametrize("heal", ["blocking", "rolling"])
def test_a_frozen_base_that_the_joiner_has_does_not_travel(new_cluster, heal):
    cluster = new_cluster(heal=heal)
    first = cluster.start(train_an_adapter, 0)
    first.contributed(step=3)
    second = cluster.start(train_an_adapter, 1)
    second.contributed(step=second.contributed()["step"] + 3)
    assert 4100 <= int(heal_of(cluster, "r1")["bytes"]) < 20_000
    stop([first, second])
    assert_whole_states_agree(first, second)
