"""The cases of lightship.torchft that CI has no time for. scripts/acceptance runs them."""

import itertools
import os
import re
import runpy
import select
import signal
import socket
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import harness
from cluster import on_replicas, stop, wait
from lightship import UsageError, torchft
from lightship.torchft.ddp import PureDistributedDataParallel
from lightship.torchft.local_sgd import DiLoCo
from lightship.torchft.manager import WorldSizeMode
from lightship.torchft.process_group import ManagedProcessGroup
from trainer import emit, pause
from training import die, join_ranks, loss, me, rows, sgd, shard, small_model

_QUICK = runpy.run_path(str(Path(__file__).with_name("test_torchft.py")))
LAUNCHER, connect, connect_with, flat = map(
    _QUICK.get, ("LAUNCHER", "connect", "connect_with", "flat")
)


def steps(manager):
    """Yields in each step, and stops on all replicas after the test has resumed any."""
    while True:
        told = torch.tensor(len(select.select([0], [], [], 0.01)[0]))
        manager.start_quorum()
        yield manager.current_step()
        if dist.is_initialized():
            dist.all_reduce(told)
        manager.allreduce(told, reduce_op=dist.ReduceOp.SUM).wait()
        committed = manager.should_commit()
        emit(
            "commit" if committed else "refusal",
            contributing=manager.is_participating(),
            replicas=manager.num_participants(),
        )
        if committed and told:
            return


def test_the_example(job):
    example = harness.ROOT / "examples/pytorch/torchft_ddp.py"
    command = [harness.BINARY, "run", "--replicas=3", "--", *LAUNCHER, example]
    output = job.run(command, env={"LIGHTSHIP_ADDRESS": ""}, min_replicas=3).wait().output
    losses = re.findall(r"step 1000, loss ([0-9.]+)", output)
    assert len(losses) == 3 and len(set(losses)) == 1 and float(losses[0]) < 0.1


def test_ranks_under_torchrun_agree_on_their_replica(job, tmp_path):
    (tmp_path / "program.py").write_text(
        "import os, torch, torch.distributed as dist, torchft\n"
        "dist.init_process_group('gloo')\n"
        "address = None if dist.get_rank() else os.environ['ONLY_FOR_RANK_0']\n"
        "group = torchft.ProcessGroupGloo()\n"
        "manager = torchft.Manager(group, None, None, 2, lighthouse_addr=address, replica_id='x')\n"
        "lane = torchft.process_group.ManagedProcessGroup(manager).register('lane')\n"
        "manager.start_quorum()\n"
        "total = torch.tensor(dist.get_rank() + 1)\n"
        "dist.all_reduce(total, group=lane)\n"
        "assert manager.should_commit() and total == 2 * (dist.get_rank() + 1)\n"
        "dist.destroy_process_group()\n"
    )
    torchrun = [*LAUNCHER, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    address = f"http://{job.options['address']}"
    env = {"GLOO_SOCKET_IFNAME": "lo", "LIGHTSHIP_ADDRESS": "", "ONLY_FOR_RANK_0": address}
    for replica in [job.run([*torchrun, tmp_path / "program.py"], env=env) for _ in range(2)]:
        replica.wait()


def with_spares():
    manager = connect_with(small_model(), world_size_mode=WorldSizeMode.FIXED_WITH_SPARES)
    for _ in steps(manager):
        mean = torch.tensor(float(me()))
        if manager.allreduce(mean).wait():
            emit("mean", mean=mean.item(), rank=manager.participating_rank())


def test_a_spare_follows_without_contributing_and_then_takes_over(cluster):
    member = cluster.start(with_spares, 1)
    member.contributed()
    spare = cluster.start(with_spares, 2)
    harness.wait_until(lambda: len(spare.events("mean", mean=1, rank=None)) > 3)
    member.kill()
    spare[0].wait_for("mean", mean=2, rank=0)
    assert all(event["replicas"] == 1 for event in spare.events())


def with_batch_norm():
    """The forward pass changes large buffers while a joiner fetches them."""
    model = nn.BatchNorm1d(1 << 18)
    manager = connect_with(model)
    for step in steps(manager):
        assert model.num_batches_tracked == 5 * step
        for _ in range(5):
            model(torch.randn(2, 1 << 18))


def test_state_that_the_forward_pass_changes_heals_at_the_first_try(cluster):
    replicas = []
    for index in range(3):
        replicas.append(cluster.start(with_batch_norm, index))
        replicas[-1].contributed()
    assert not any(replica.events("refusal") for replica in stop(replicas))


def with_a_drift():
    state = {"weight": torch.zeros(1)}
    manager = connect(lambda saved: (state.update(saved), emit("load")), lambda: state, minimum=3)
    while manager.current_step() < 10:
        manager.start_quorum()
        if manager.should_commit() and (manager.current_step(), me()) == (4, 2):
            state["weight"] += 1
    emit("end", weight=state["weight"].item())


@pytest.mark.parametrize(("options", "weight"), [({}, 1), ({"audit_every": 2}, 0)])
def test_the_audit_is_off_unless_it_is_asked_for(new_cluster, options, weight):
    assert new_cluster(**options).run(with_a_drift, 3)[2].events("end")[0]["weight"] == weight


def with_a_failing_lane():
    """Rank 1 of the donor cannot serve at first. Both state functions run a collective."""
    join_ranks()
    failures = []

    def meet(word):
        words = [None, None]
        dist.all_gather_object(words, word)
        assert words == [word, word]

    def save():
        meet("save")
        if failures and failures.pop():
            emit("failed")
            raise OSError("not now")
        return 1

    manager = connect(lambda _: (meet("load"), emit("load")), save)
    for step in steps(manager):
        meet("step")
        if (me(), dist.get_rank(), step) == (0, 1, 0):
            failures.append(True)


def test_no_rank_loads_unless_all_of_its_replica_can(cluster):
    donor = cluster.start(with_a_failing_lane, 0, ranks=2)
    donor.contributed()
    joiner = cluster.start(with_a_failing_lane, 1, ranks=2)
    joiner.contributed()
    stop([donor, joiner])
    assert donor[1].events("failed")
    assert [len(rank.events("load")) for rank in joiner] == [1, 1]


def with_a_stateful_loader(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    data = range(100_000)
    sampler = torchft.DistributedSampler(data, me(), 2, group_rank=0, num_replicas=1, shuffle=False)
    loader = StatefulDataLoader(data, sampler=sampler, num_workers=workers)
    batches = iter(loader)

    def load(saved):
        nonlocal batches
        loader.load_state_dict(saved)
        batches = iter(loader)

    for step in steps(connect(load, loader.state_dict)):
        assert next(batches).item() == 2 * step + me()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_data_loader_heals(cluster, workers):
    pytest.importorskip("torchdata")
    first = cluster.start(with_a_stateful_loader, 0, workers=workers)
    first.contributed()
    second = cluster.start(with_a_stateful_loader, 1, workers=workers)
    second.contributed()
    stop([first, second])


@on_replicas(2)
def test_a_scheduler_takes_the_wrapper_of_the_optimizer():
    model, reference = small_model(), small_model()
    plain = sgd(model)
    manager = connect_with(model, plain)
    optimizer = torchft.Optimizer(manager, plain)
    wrapped = PureDistributedDataParallel(manager, model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(3):
        optimizer.zero_grad()
        loss(wrapped, step, me()).backward()
        optimizer.step()
        scheduler.step()
        reference.zero_grad()
        (loss(reference, step, 0) / 2 + loss(reference, step, 1) / 2).backward()
        sgd(reference, 0.1 * 0.5**step).step()
    assert flat(model) == pytest.approx(flat(reference), rel=1e-9)


@on_replicas(2)
def test_a_step_that_all_skip_costs_no_refusal_and_a_quorum_may_vote_twice():
    manager = connect()
    group = ManagedProcessGroup(manager)
    for value in (1.0, 3.0):
        manager.start_quorum()
        mean = torch.tensor(value + me())
        dist.all_reduce(mean, dist.ReduceOp.AVG, group)
        assert mean == value + 0.5 and group.size() == 2
    assert manager.should_commit() and manager.current_step() == 1
    assert manager.should_commit() and manager.current_step() == 2
    manager.report_error(OSError("too late"))
    with pytest.raises(UsageError, match="between two votes"):
        manager.should_commit()
    manager.start_quorum()
    assert manager.should_commit() and manager.allreduce(mean).wait()
    if me():
        manager.report_error(OSError("in time"))
    assert not manager.should_commit() and not manager.should_commit()


@on_replicas(2)
def test_should_quantize_rounds_floats_to_8_bits_and_leaves_the_rest():
    manager = connect()
    manager.start_quorum()
    ramp = torch.linspace(-1, 1, 1000)
    rounded, wide = ramp * (1 + 2 * me()), ramp.double() * (1 + 2 * me())
    manager.allreduce(rounded, should_quantize=True)
    manager.allreduce(wide, should_quantize=True)
    assert manager.should_commit()
    assert 0 < (rounded - 2 * ramp).abs().max() < 2 / 127 and wide.equal(2 * ramp.double())


def streaming(windows=4, dies_at=None, pauses_at=()):
    """One outer optimizer for two fragments, with a delay. All replicas see the same data."""
    model = shard(small_model())
    inner, outer = sgd(model), sgd(model, 0.7, momentum=0.9)
    manager = connect_with(model, use_async_quorum=False)
    try:
        with DiLoCo(manager, [model[0], model[3]], inner, outer, 6, fragment_sync_delay=1):
            for count in range(3 * windows):
                if count == dies_at:
                    die()
                if count in pauses_at:
                    pause(count=count)
                inner.zero_grad()
                model(rows(count)).square().mean().backward()
                inner.step()
    except SystemExit as leaving:
        emit("left", count=count)
        os._exit(leaving.code)
    emit("end", weights=flat(model), step=manager.current_step())


@pytest.mark.parametrize(("ranks", "dies_at"), list(itertools.product([1, 2], [4, 5])))
def test_a_death_costs_diloco_no_inner_step(new_cluster, ranks, dies_at):
    (alone,) = new_cluster().run(streaming)
    cluster = new_cluster()
    # Neither asks for a quorum before the other has connected.
    survivor = cluster.start(streaming, 0, ranks, pauses_at=[0])
    victim = cluster.start(streaming, 1, ranks, pauses_at=[0], dies_at=dies_at)
    resume_together([*survivor, *victim])
    victim.died()
    (end,), (wanted,) = survivor.wait().events("end"), alone.events("end")
    assert "was not committed" in survivor[0].output
    assert end["step"] == 4 and end["weights"] == pytest.approx(wanted["weights"], rel=1e-9)


def resume_together(ranks):
    for rank in ranks:
        rank.wait_for("paused")
    for rank in ranks:
        rank.resume()


def test_a_drain_does_not_wait_for_the_end_of_a_window(cluster):
    stayer = cluster.start(streaming, 0, pauses_at=[0])
    leaver = cluster.start(streaming, 1, pauses_at=[0, 3])
    resume_together([*stayer, *leaver])
    leaver[0].wait_for("paused", count=3)
    leaver[0].signal(signal.SIGTERM)
    leaver[0].resume()
    assert leaver.wait(128 + signal.SIGTERM).events("left", count=3)
    assert wait([stayer])[0].events("end", step=4)


def test_consent_reaches_the_lighthouse(job):
    program = (
        "import glob, torchft.coordination as coordination\n"
        "server = coordination.LighthouseServer('127.0.0.1:0', 1, flags=['--http=off'])\n"
        "for children in glob.glob('/proc/self/task/*/children'):\n"
        "    for child in open(children).read().split():\n"
        "        print(open(f'/proc/{child}/cmdline').read().split('\\0'))\n"
    )
    for flags in ([], ["--insecure"]):
        output = job.run([*LAUNCHER, *flags, "-c", program]).wait().output
        assert "'lighthouse'" in output and ("'--insecure'" in output) == bool(flags)


def with_two_optimizers():
    model = small_model()
    manager = connect_with(model)
    optimizers = [torchft.Optimizer(manager, sgd(model[index])) for index in (0, 3)]
    wrapped = torchft.DistributedDataParallel(manager, model)
    while True:
        for optimizer in optimizers:
            optimizer.zero_grad()
        select.select([0], [], [], 0.1)  # A joiner most likely asks now, before the first vote.
        step = manager.current_step()
        loss(wrapped, step, me()).backward()
        for optimizer in optimizers:
            optimizer.step()
        emit("looping")
        if manager.current_step() == step + 2 and manager.num_participants() == 2:
            return emit("end", weights=flat(model), step=step)


def test_a_replica_joins_between_the_votes_of_two_optimizers(new_cluster):
    cluster = new_cluster(retry_timeout=5)
    first = cluster.start(with_two_optimizers, 0)
    first[0].wait_for("looping")
    replicas = wait([first, cluster.start(with_two_optimizers, 1)])
    assert replicas[0].events("end") == replicas[1].events("end")


def with_a_port(port):
    manager = connect(port=port)
    manager.start_quorum()
    assert manager.should_commit()


def test_only_the_first_rank_listens_on_the_port(cluster):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    cluster.run(with_a_port, 1, ranks=2, port=port)


def with_a_head_for_each(views):
    class Either(nn.ModuleList):
        def forward(self, inputs):
            return self[me()](inputs)

    model = Either([small_model(), small_model()])
    plain = sgd(model, weight_decay=0.1)
    manager = connect_with(model, world_size_mode=WorldSizeMode.FIXED_WITH_SPARES)
    optimizer = torchft.Optimizer(manager, plain)
    wrapped = torchft.DistributedDataParallel(manager, model, gradient_as_bucket_view=views)
    while True:
        select.select([0], [], [], 0.01)
        optimizer.zero_grad()
        loss(wrapped, manager.current_step()).backward()
        optimizer.step()
        emit("weights", step=manager.current_step(), weights=flat(model))


@pytest.mark.parametrize("views", [False, True])
def test_ddp_agrees_on_a_parameter_that_only_a_spare_uses(cluster, views):
    member = cluster.start(with_a_head_for_each, 0, views=views)[0]
    member.wait_for("weights")
    spare = cluster.start(with_a_head_for_each, 1, views=views)[0]
    step = spare.wait_for("weights")["step"] + 2
    assert member.wait_for("weights", step=step) == spare.wait_for("weights", step=step)
