"""Programs that are written against torchft's API. all_torchft.py has the slower cases."""

import argparse
import collections
import dataclasses
import itertools
import os
import select
import signal
import socket
import sys
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_reduce, wait_tensor
from torch.distributed.fsdp import FSDPModule

import harness
from cluster import on_replicas, stop, wait
from lightship import StateError, UsageError, torchft
from lightship.torchft._objects import Objects
from lightship.torchft.coordination import LighthouseClient, LighthouseServer
from lightship.torchft.local_sgd import DiLoCo, LocalSGD
from lightship.torchft.process_group import ManagedProcessGroup
from trainer import emit, pause
from training import die, loss, me, scratch, sgd, shard, shards, small_model, whole

LAUNCHER = [sys.executable, "-m", "lightship.torchft"]


def connect(load=None, save=None, minimum=1, **keywords):
    return torchft.Manager(torchft.ProcessGroupGloo(), load, save, minimum, **keywords)


def connect_with(*parts, on_save=lambda: None, **keywords):
    def save():
        on_save()
        return [part.state_dict() for part in parts]

    def load(saved):
        for part, its in zip(parts, saved, strict=True):
            part.load_state_dict(its)

    return connect(load, save, **keywords)


def flat(model):
    return torch.cat([whole(p).detach().flatten() for p in model.parameters()]).tolist()


def train(seed=0, forward_first=False):
    """Under DDP with two micro-batches, or with several ranks under fully_shard and a hook."""
    model = shard(small_model(seed))
    plain = sgd(model, momentum=0.9)
    # Gathering the weights stands for torchtitan's state functions, which run collectives.
    manager = connect_with(model, plain, on_save=lambda: flat(model))
    optimizer, group = torchft.Optimizer(manager, plain), ManagedProcessGroup(manager)
    units = [unit for unit in model.modules() if isinstance(unit, FSDPModule)]
    for unit in units:
        unit.set_all_reduce_hook(lambda sums: dist.all_reduce(sums, dist.ReduceOp.AVG, group))
    wrapped = model if units else torchft.DistributedDataParallel(manager, model)
    while True:
        told = torch.tensor(len(select.select([0], [], [], 0.01)[0]))
        early = loss(wrapped, manager.current_step(), me(), 0) if forward_first else None
        optimizer.zero_grad()
        step = manager.current_step()
        if forward_first or units:
            (early or loss(wrapped, step, me(), 0)).backward()
        else:
            with wrapped.no_sync():
                loss(wrapped, step, me(), 0).backward()
            loss(wrapped, step, me(), 1).backward()
        if units:
            dist.all_reduce(told)
        manager.allreduce(told, reduce_op=dist.ReduceOp.SUM).wait()
        optimizer.step()
        if manager.current_step() == step:
            emit("refusal")
            continue
        replicas = manager.num_participants()
        emit("commit", step=step, contributing=manager.is_participating(), replicas=replicas)
        if told:
            return emit("end", weights=flat(model), **manager.state_dict())


def assert_as_one_process(replicas, microbatches):
    """The first replica has been in every step, and its only peers have had the index 1."""
    counts = [event["replicas"] for event in replicas[0].events()]
    model = small_model()
    optimizer = sgd(model, momentum=0.9)
    for step, count in enumerate(counts):
        optimizer.zero_grad()
        for index, micro in itertools.product(range(count), range(microbatches)):
            (loss(model, step, index, micro) / count).backward()
        optimizer.step()
    first, second = (replica.events("end")[0] for replica in replicas)
    assert first == second
    assert first["weights"] == pytest.approx(flat(model), rel=1e-9)
    assert (first["step"], first["batches_committed"]) == (len(counts), sum(counts))


@pytest.mark.parametrize(
    ("ranks", "forward_first", "microbatches"), [(1, False, 2), (1, True, 1), (2, False, 1)]
)
def test_a_kill_and_a_heal_equal_one_process(cluster, ranks, forward_first, microbatches):
    keywords = {"ranks": ranks, "forward_first": forward_first}
    survivor = cluster.start(train, 0, **keywords)
    survivor.contributed()
    victim = cluster.start(train, 1, seed=1, **keywords)
    victim.contributed()
    victim.kill()
    joiner = cluster.start(train, 1, seed=2, **keywords)
    joiner.contributed()
    stop([survivor, joiner])
    assert len(survivor.events("refusal")) <= 1
    assert_as_one_process([survivor, joiner], microbatches)


def train_until_exit():
    with pytest.raises(SystemExit) as leaving:
        train()
    os._exit(leaving.value.code)


def test_sigterm_ends_the_program_and_costs_the_others_nothing(cluster):
    stayer, leaver = cluster.start(train, 0), cluster.start(train_until_exit, 1)
    stayer.contributed(replicas=2)
    leaver[0].signal(signal.SIGTERM)
    leaver.wait(128 + signal.SIGTERM)
    stop([stayer])
    assert not stayer.events("refusal") and not leaver.events("end")


@dataclasses.dataclass(frozen=True)
class Best:
    loss: float


def odd_state(step):
    return {
        "counts": collections.defaultdict(list, {"a": [step]}),
        "recent": collections.deque([step], maxlen=3),
        "best": {Best(step / 2): {Best(step)}},
        # A replica at step 0 has met none of these classes.
        "later": step and argparse.Namespace(at=urlsplit(f"//{step}"), why=signal.SIGTERM),
        "folder": Path(f"run-{step}"),
        "numpy": np.random.default_rng(step),
        "torch": torch.Generator().manual_seed(step),
        "norm": nn.BatchNorm1d(2).state_dict(),
    }


def resume(steps):
    step = steps[me()]
    manager = connect(minimum=len(steps))
    manager.register_state_dict_fn("odd", lambda saved: state.update(saved), lambda: state)
    state = odd_state(step)
    manager.load_state_dict({"step": step, "batches_committed": 2 * step})
    manager.start_quorum()
    assert manager.state_dict() == {"step": max(steps), "batches_committed": 2 * max(steps)}
    assert manager.should_commit()
    wanted = odd_state(max(steps))
    assert state.pop("numpy").random() == wanted.pop("numpy").random()
    assert state.pop("torch").get_state().equal(wanted.pop("torch").get_state())
    assert state.pop("norm")._metadata == wanted.pop("norm")._metadata
    assert repr(state) == repr(wanted)


def test_the_latest_checkpoint_wins_and_objects_heal(cluster):
    cluster.run(resume, 3, steps=[0, 70_000, 300])


def test_a_peer_cannot_name_code_to_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(StateError, match=r"touch.* not trusted"):
        Objects().rebuild(Objects().take_apart(Trap()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.core
@on_replicas(2)
def test_the_calls_of_a_hand_written_loop():
    own = {"index": me()}
    manager = connect(own.update, lambda: own, init_sync=False, max_retries=1)
    group = ManagedProcessGroup(manager).register("lane")
    assert (manager.participating_rank(), manager.num_participants()) == (None, 0)
    with pytest.raises(UsageError, match="start_quorum"):
        manager.allreduce(torch.ones(1))
    manager.start_quorum()
    manager.start_quorum()
    assert own == {"index": me()}
    seen, many = [], [torch.tensor(float(me())) for _ in range(1500)]
    work = manager.allreduce(torch.tensor([2.0 * me()]))
    work.get_future().then(lambda done: seen.append(done.value().tolist()))
    assert work.wait() and seen == [[1.0]]
    for tensor in many:
        manager.allreduce(tensor)
    assert manager.should_commit() and all(tensor == 0.5 for tensor in many)
    assert wait_tensor(all_reduce(torch.tensor(manager.participating_rank()), "sum", group)) == 1
    # The veto below would cancel that collective on a replica that is still in it.
    (scratch() / f"reduced-{me()}").touch()
    harness.wait_until((scratch() / f"reduced-{1 - me()}").exists, "the other's collective")
    for last_try in (False, True):
        manager.start_quorum()
        assert manager.errored() is None
        if me():
            never = torch.futures.Future()
            assert manager.wrap_future(never, "default", timedelta(milliseconds=1)).wait()
            assert isinstance(manager.errored().original_exception, TimeoutError)
        if last_try:
            with pytest.raises(RuntimeError, match="max_retries=1"):
                manager.should_commit()
        else:
            assert not manager.should_commit() and manager.current_step() == 1


@pytest.mark.core
@on_replicas(2)
def test_ddp_agrees_on_a_parameter_that_one_replica_leaves_unused():
    class Either(nn.ModuleList):
        def forward(self, inputs):
            return self[me()](inputs)

    model = Either([nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, 1)])
    manager = connect_with(model)
    optimizer = torchft.Optimizer(manager, sgd(model, fused=True))
    wrapped, scaler = torchft.DistributedDataParallel(manager, model), torch.amp.GradScaler("cpu")
    optimizer.zero_grad()
    before = [layer.bias.item() for layer in model]
    scaler.scale(wrapped(torch.ones(1))).backward()
    scaler.step(optimizer)
    moves = [was - layer.bias.item() for was, layer in zip(before, model, strict=True)]
    assert moves == pytest.approx([0.05, 0.05, 0], abs=1e-6)


def periodic(delay, alpha, dies_at=None):
    """DiLoCo with two fragments and windows of 2 steps, or LocalSGD if `delay` is None."""
    model = small_model()
    inner = sgd(model)
    manager = connect_with(model, minimum=2, use_async_quorum=False)
    fragments = [model[0], model[3]]
    outer = [sgd(fragment, 0.7, momentum=0.9) for fragment in fragments]
    if delay is None:
        context = LocalSGD(manager, model, inner, 2)
    else:
        keywords = {"fragment_sync_delay": delay, "fragment_update_alpha": alpha}
        context = DiLoCo(manager, fragments, inner, outer, 4, **keywords)
    with context:
        while manager.current_step() < 6:
            if manager.current_step() == dies_at:
                die()
            inner.zero_grad()
            loss(model, manager.current_step(), me()).backward()
            inner.step()
    emit("end", weights=shards(model))


def periodic_by_hand(delay, alpha, healed_at):
    """In its first window and in `healed_at`, replica 1 takes over the state of replica 0."""
    shared, *models = small_model(), small_model(), small_model()
    outer = [sgd(shared[index], 0.7, momentum=0.9) for index in (0, 3)]
    for window in range(6):
        ours, *theirs = [
            list((m if delay is None else m[window % 2 * 3]).parameters())
            for m in (shared, *models)
        ]
        for inner_step in (1, 2):
            for index, model in enumerate(models):
                model.zero_grad()
                loss(model, window, index).backward()
                sgd(model).step()
            if inner_step == 2 - (delay or 0):
                if window in healed_at:
                    models[1].load_state_dict(models[0].state_dict())
                means = [(a + b).detach() / 2 for a, b in zip(*theirs, strict=True)]
        for weight, mean in zip(ours, means, strict=True):
            weight.grad = weight.detach() - mean
        (sgd(shared, 1) if delay is None else outer[window % 2]).step()
        for weights in theirs:
            for weight, common in zip(weights, ours, strict=True):
                weight.data.copy_(alpha * weight + (1 - alpha) * common)
    return [shards(model) for model in models]


@pytest.mark.parametrize(("delay", "alpha", "dies_at"), [(None, 0, 3), (0, 0, 3), (1, 0.5, None)])
def test_local_sgd_and_diloco_follow_their_definitions(cluster, delay, alpha, dies_at):
    replicas = [cluster.start(periodic, 0, delay=delay, alpha=alpha)]
    replicas[0][0].wait_for_text("waiting")
    replicas.append(cluster.start(periodic, 1, delay=delay, alpha=alpha, dies_at=dies_at))
    if dies_at is not None:
        replicas[1].died()
        replicas[1] = cluster.start(periodic, 1, delay=delay, alpha=alpha)
    wanted = periodic_by_hand(delay, alpha, healed_at=(0, dies_at))
    for replica, weights in zip(wait(replicas), wanted, strict=True):
        assert replica.events("end")[0]["weights"] == pytest.approx(weights, rel=1e-9)


@on_replicas()
def test_what_has_no_counterpart_is_refused_by_name():
    class Mine(torchft.checkpointing.CheckpointTransport):
        def send_checkpoint(self, *arguments):
            pass

    manager = connect()
    for name, call in {
        "shrink_only": lambda: manager.start_quorum(shrink_only=True),
        "allow_heal=False": lambda: manager.start_quorum(allow_heal=False),
        "Mine": lambda: connect(checkpoint_transport=Mine()),
        "LighthouseClient": lambda: LighthouseClient("127.0.0.1:1", timedelta(1)),
        "ProcessGroupXCCL": torchft.ProcessGroupXCCL,
        "ProcessGroupGloo.configure": lambda: torchft.ProcessGroupGloo().configure("", "", 0, 1),
    }.items():
        with pytest.raises(UsageError, match=f"{name}.* no counterpart"):
            call()


def step_without_state():
    manager = connect(replica_id="same")
    while True:
        manager.start_quorum()
        if manager.should_commit():
            emit("commit", contributing=True)
        select.select([0], [], [], 0.01)


def test_a_joiner_without_state_functions_does_not_train_on(cluster):
    cluster.start(step_without_state, 0).contributed()
    joiner = cluster.start(step_without_state, 1).wait(1)
    assert "no state functions; pass" in joiner[0].output and not joiner.events()


def test_the_name_reaches_children_and_wins_over_another_torchft(job, tmp_path):
    (tmp_path / "torchft").mkdir()
    (tmp_path / "torchft/__init__.py").write_text("raise SystemExit('the other torchft')")
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.customized = True")
    (tmp_path / "program.py").write_text(
        "import importlib.util, multiprocessing, subprocess, sys\n"
        "assert importlib.util.find_spec('torchft') and customized\n"
        "import torchft.coordination, lightship.torchft.coordination as ours\n"
        "assert torchft.coordination is ours and 'torch' not in sys.modules\n"
        "if __name__ == '__main__':\n"
        "    assert sys.argv[1:] == ['--insecure', '-m'] and sys.dont_write_bytecode\n"
        "    child = multiprocessing.get_context('spawn').Process(target=print, args=['spawned'])\n"
        "    child.start(), child.join()\n"
        "    subprocess.run(['torchft_lighthouse', '--help'], check=True)\n"
        "    subprocess.run([sys.executable, '-c', 'import torchft.parameter_server'])\n"
        "    sys.exit(7)\n"
    )
    command = [sys.executable, "-B", *LAUNCHER[1:], tmp_path / "program.py", "--insecure", "-m"]
    path = {"PYTHONPATH": f"{tmp_path}:{harness.environment()['PYTHONPATH']}"}
    output = job.run(command, env=path).wait(7).output
    assert "spawned" in output and "Runs a Lightship lighthouse" in output
    assert "torchft.parameter_server has no counterpart" in output


def test_a_lighthouse_beyond_loopback_needs_consent(monkeypatch):
    monkeypatch.delenv("TORCHFT_INSECURE", raising=False)
    with pytest.raises(UsageError, match="TORCHFT_INSECURE=1"):
        LighthouseServer(bind="[::]:0", min_replicas=1)


def one_step(address):
    del os.environ["LIGHTSHIP_REPLICA"]
    manager = connect(lighthouse_addr=address, replica_id="shared by both")
    manager.start_quorum()
    pause(replicas=manager.num_participants(), committed=manager.should_commit())


def test_the_lighthouse_sets_min_replicas_and_dies_with_its_owner(cluster, job):
    flags = ["--bind", "127.0.0.1:0", "--min_replicas", "2", "--quorum_tick_ms", "9", "--http=off"]
    owner = job.run([sys.executable, "-m", "lightship.torchft.lighthouse", *flags])
    address = owner.wait_for_text("TORCHFT_LIGHTHOUSE=").strip().partition("=")[2]
    assert "--quorum_tick_ms has no effect" in owner.output
    first = cluster.start(one_step, 0, address=address)[0]
    first.wait_for_text("min_replicas")
    cluster.start(one_step, 1, address=address)
    first.wait_for("paused", replicas=2, committed=True)
    owner.kill()

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(address.split("?")[0].split(":")[-1])))

    harness.wait_until(refuses, "the lighthouse to die")
