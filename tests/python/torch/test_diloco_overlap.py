"""DiLoCo's delay and blend, its vote in the background, and replicas of different speeds."""

import math
import os
import signal
import threading
import time
import types
from statistics import mean

import pytest
import torch
from torch import nn

from cluster import on_replicas, wait
from harness import wait_until
from lightship import UsageError
from lightship.torch import Checkpoints, DiLoCo, Loader, Stream, _inner_loop
from lightship.torch._pace import Pace
from trainer import emit, pause
from training import me, scratch, sgd, shard, shards, small_model

INNER, OUTER, MOMENTUM, WINDOW = 0.1, 0.7, 0.9, 4


def targets(replica, step):
    return [replica + 0.1 * step, 2.0 - replica * step]


def by_hand(replicas_in_window, delay=2, blend=0.5, made=None):
    """Two numbers, each a fragment. Returns the global weight after each window.

    `made` has the inner steps of the replicas that leave some out.
    """
    shared, velocity, history, weights = [1.0, -1.0], [0.0, 0.0], [], {}
    for number, replicas in enumerate(replicas_in_window):
        i, sent, work = number % 2, {}, {}
        start, end = number * WINDOW, (number + 1) * WINDOW
        for replica in replicas:
            mine = weights.setdefault(replica, list(shared))
            own = (made or {}).get(replica, range(end))
            for step in range(start, end):
                for j, target in enumerate(targets(replica, step) if step in own else ()):
                    mine[j] -= INNER * (mine[j] - target)
                if step == end - delay - 1:
                    sent[replica] = shared[i] - mine[i]
            if replica in replicas_in_window[max(0, number - 1)]:
                work[replica] = mean(step in own for step in range(max(0, start - WINDOW), end))
        progress = sum(work[r] * sent[r] for r in work) / sum(work.values())
        velocity[i] = MOMENTUM * velocity[i] + progress
        shared[i] -= OUTER * (progress + MOMENTUM * velocity[i])
        for replica in replicas:
            weights[replica][i] = (1 - blend) * shared[i] + blend * weights[replica][i]
        history.append(shared[i])
    return pytest.approx(history, rel=1e-12)


def two_numbers(
    windows,
    pause_in=(),
    veto_in=None,
    collective_from=math.inf,
    collective_in=None,
    same_data=False,
    seconds=None,
    delay=2,
    **options,
):
    """With `seconds`, the loop's clock says that each inner step takes so long on rank 0."""
    model = nn.Sequential(*(nn.Linear(1, 2, bias=False).double() for _ in range(2)))
    for layer, value in zip(model, (1, -1), strict=True):
        nn.init.constant_(layer.weight, value)  # Each of two ranks gets the number.
    model = shard(model)
    inner, outer = sgd(model, INNER), sgd(model, OUTER, momentum=MOMENTUM, nesterov=True)
    clock = [0.0]
    if seconds:
        _inner_loop.time = types.SimpleNamespace(monotonic=lambda: clock[0])
    options = {"blend": 0.5, "sync_every": 2 * WINDOW, "fragments": list(model), **options}
    if options.pop("saves", False):
        options["checkpoints"] = Checkpoints(scratch() / "saved", every=100)
    with DiLoCo(model, inner, outer, delay=delay, **options) as diloco:

        def on_thread(kind):
            emit(kind, main=threading.current_thread() is threading.main_thread())

        diloco.register_state(
            "witness", save=lambda: on_thread("saved"), load=lambda _: on_thread("loaded")
        )
        outer.register_step_post_hook(
            lambda *_: emit("commit", weight=shards(model[(diloco.step - 1) % 2])[0])
        )
        for step in diloco.steps(windows * WINDOW):
            for layer, target in zip(model, targets(0 if same_data else me(), step), strict=True):
                layer.weight.grad = layer.weight.detach() - target
            inner.step()
            clock[0] += (seconds or 0) / (1 + diloco.rank)
            diloco.record("steps", 1, op="sum")
            if step >= collective_from or step % WINDOW == collective_in:
                assert (
                    diloco.replica_group.barrier().wait() and diloco.allreduce(bytearray(1)).wait()
                )
            if step == veto_in:
                diloco.report_error("on purpose")
            if step in pause_in:
                pause(step=step)
            position = [diloco.step, diloco.batches()[0] % WINDOW]
            emit("inner", step=step, position=position, metrics=diloco.metrics)
    emit("end", outcome=diloco.outcome)


def weights_of(replica):
    return [event["weight"] for event in replica.events()]


def inner_steps(replica):
    return [event["step"] for event in replica.events("inner")]


@pytest.mark.parametrize(("delay", "blend"), [(0, 0.5), (1, 0), (2, 1), (3, 0.25)])
def test_delay_and_blend_match_a_calculation_by_hand(cluster, delay, blend):
    for replica in cluster.run(two_numbers, 2, windows=5, delay=delay, blend=blend):
        assert weights_of(replica) == by_hand([[0, 1]] * 5, delay, blend)


@pytest.mark.core
@pytest.mark.parametrize("ranks", [1, 2])
def test_inner_steps_wait_for_no_peer_and_the_vote_for_no_inner_step(new_cluster, ranks):
    cluster = new_cluster(min_replicas=2)
    ahead = cluster.start(two_numbers, 0, ranks, windows=3)
    behind = cluster.start(two_numbers, 1, ranks, windows=3, pause_in=[1, 2])
    ahead[0].wait_for("inner", step=3)
    for step in (1, 2):
        for rank in behind:
            rank.wait_for("paused", step=step)
        if step == 2:
            ahead[0].wait_for("inner", step=7)
        for rank in behind:
            rank.resume()
    for replica in wait([ahead, behind]):
        assert weights_of(replica) == by_hand([[0, 1]] * 3)
        # The loop sees a step go on until its window ends. What it records after the vote has
        # begun counts in the next.
        events = replica.events("inner")
        assert [e["position"] for e in events] == [[*divmod(n, WINDOW)] for n in range(12)]
        counts = [e["metrics"].get("steps", 0) / ranks for e in events]
        assert counts == [0] * 4 + [4] * 4 + [8] * 4


@pytest.mark.parametrize("audit_every", [0, 1])
def test_a_reduction_that_a_death_breaks_is_tried_again_between_inner_steps(
    new_cluster, audit_every
):
    """For an audit the retry has to save the state, which it may only between two inner steps."""
    cluster = new_cluster(min_replicas=2, audit_every=audit_every)
    free = cluster.start(until_another_is_ahead, 0, waits=False)
    held = cluster.start(until_another_is_ahead, 1, waits=True)
    victim = cluster.start(until_another_is_ahead, 2, waits=False, victim=True)
    for replica in (free, held):
        replica[0].wait_for("sent")
    victim[0].wait_for("paused")
    victim.kill()
    for replica in wait([free, held]):
        assert "was not committed" in replica[0].output
        assert replica.events("end", weight=-1.5)


def until_another_is_ahead(waits, victim=False):
    """One inner step is sent, in a window so long that only a vote in the background can end it."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    inner, done = sgd(model, 1), scratch() / "done"
    length = 10**9
    with DiLoCo(model, inner, sgd(model, 1), sync_every=length, delay=length - 1) as diloco:
        while diloco.start_step() and diloco.num_participants < 3:
            diloco.report_error("not all are here")
            diloco.should_commit()
        diloco.report_error("to start with the loop")
        diloco.should_commit()
        for step in diloco.steps():
            model.weight.grad = torch.full_like(model.weight, 1 + me())
            inner.step()
            if victim:
                pause()
            if step == 1:
                emit("sent")
            if step >= 1 and (not waits or done.exists()):
                break
        assert diloco.should_commit()
        done.touch()
        diloco.finish()
    emit("end", weight=model.weight.item())


def count_in_a_buffer():
    """Each inner step puts its number all over a buffer, so a copy that one overtakes is uneven."""
    model = nn.Linear(1, 1)
    model.register_buffer("numbers", torch.zeros(32 << 20, dtype=torch.int32))
    with DiLoCo(model, sgd(model), sgd(model), sync_every=10**9, delay=10**9 - 1) as diloco:
        for step in diloco.steps():
            if me() == 2:
                emit("healed", even=(len(set(model.numbers[:: 1 << 20].tolist()) - {0}) == 1))
            if me():
                pause()
            model.numbers[:: 1 << 20] = 1 + step
            if step == 1:
                emit("sent")


def test_a_retry_copies_the_buffers_for_a_joiner_between_two_inner_steps(new_cluster):
    cluster = new_cluster(min_replicas=2)
    survivor, victim = cluster.start_all(count_in_a_buffer, 2)
    survivor[0].wait_for("sent")
    victim.kill()
    newcomer = cluster.start(count_in_a_buffer, 2)
    assert newcomer[0].wait_for("healed")["even"]
    for replica in (newcomer, survivor):
        replica.kill()


def test_a_refused_reduction_is_never_applied_and_its_retry_sends_the_same(cluster):
    for replica in cluster.run(two_numbers, 2, windows=3, veto_in=5):
        assert "on purpose" in replica[0].output
        assert inner_steps(replica) == list(range(12))
        assert weights_of(replica) == by_hand([[0, 1]] * 3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_retry_in_the_background_heals_a_newcomer(new_cluster, ranks):
    cluster = new_cluster(min_replicas=2, audit_every=1)
    survivor = cluster.start(two_numbers, 0, ranks, windows=5)
    victim = cluster.start(two_numbers, 1, ranks, windows=5, pause_in=[9])
    victim[0].wait_for("paused")
    survivor[0].wait_for("inner", step=11)
    victim.kill()
    newcomer = cluster.start(two_numbers, 2, ranks, windows=5)
    wait([survivor, newcomer])
    assert inner_steps(survivor) == list(range(20)) and inner_steps(newcomer) == list(range(8, 20))
    assert weights_of(survivor) == by_hand([[0, 1]] * 2 + [[0, 2]] * 3)
    assert weights_of(newcomer) == weights_of(survivor)[2:]
    assert not survivor.events("saved", main=False)


@pytest.mark.parametrize("heal", ["blocking", "rolling"])
def test_a_replica_joins_while_a_vote_is_in_the_background(new_cluster, heal):
    cluster = new_cluster(audit_every=1)
    first = cluster.start(two_numbers, 0, windows=10, pause_in=[6])
    first[0].wait_for("paused")
    second = cluster.start(two_numbers, 1, windows=10, heal=heal)
    second[0].wait_for_text("waiting for the next commit")
    first[0].resume()
    wait([first, second])
    alone = inner_steps(second)[0] // WINDOW
    assert weights_of(first) == by_hand([[0]] * alone + [[0, 1]] * (10 - alone))
    assert weights_of(second)[alone - 10 :] == weights_of(first)[alone:]


def report_votes():
    model = small_model()
    with DiLoCo(model, sgd(model), sgd(model), sync_every=20, delay=16, heal="rolling") as diloco:
        for step in diloco.steps(200):
            if diloco.__lightship_session__().vote:
                followed = diloco.process_group.size > diloco.num_participants
                emit("voting", left=20 - step % 20, followed=followed)
            if step == 0 and me() == 0:
                pause()


def test_the_vote_leaves_a_rolling_joiner_most_of_the_window(cluster):
    first = cluster.start(report_votes, 0)
    first[0].wait_for("paused")
    second = cluster.start(report_votes, 1)
    second[0].wait_for_text("waiting for the next commit")
    first[0].resume()
    wait([first, second])
    assert max(event["left"] for event in first.events("voting", followed=False)) == 16
    assert max(event["left"] for event in first.events("voting", followed=True)) == 2


def be_dropped():
    """Replica 1 stalls before it sends, and is then due for a heal in the rest of that window."""
    model, calls = small_model(), []
    with DiLoCo(model, sgd(model), sgd(model), sync_every=4, delay=2) as diloco:
        diloco.register_state("witness", save=lambda: calls.append("save"), load=calls.append)
        for step in diloco.steps():
            if me() == 0:
                emit("inner", replicas=diloco.num_participants)
                time.sleep(0.002)
            elif step % 4 == 0 and "left" in calls:
                emit("healed", calls=calls[calls.index("left") :])
            elif step % 4 == 1:
                pause()
            elif step % 4 == 2:
                calls.clear()
                wait_until(lambda: diloco.__lightship_session__().vote._errand, "the heal to begin")
                assert not diloco.replica_group.barrier().wait()
            elif step % 4 == 3:
                assert not calls
                calls.append("left")


def test_a_replica_that_was_dropped_is_healed_only_when_its_window_is_over(new_cluster):
    cluster = new_cluster(straggler_timeout="1s")
    first = cluster.start(be_dropped, 0)
    first[0].wait_for("inner")
    late = cluster.start(be_dropped, 1)
    late[0].wait_for("paused")
    first[0].wait_for("inner", replicas=2)
    wait_until(lambda: first.events("inner")[-1]["replicas"] == 1, "the straggler to be dropped")
    late[0].resume()
    assert "save" in late[0].wait_for("healed")["calls"]
    for replica in (late, first):
        replica.kill()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resume_sends_the_progress_that_was_sent_before_the_drain(new_cluster, ranks):
    """With collectives there is no early vote, so a drain takes effect within the delay."""
    keywords = {"windows": 3, "collective_from": 0, "saves": True}
    drained = new_cluster().start(two_numbers, 0, ranks, pause_in=[6], **keywords)
    for rank in drained:
        rank.wait_for("paused")
        rank.signal(signal.SIGTERM)
        rank.resume()
    assert wait([drained])[0].events("end", outcome="drained")
    (resumed,) = new_cluster().run(two_numbers, 1, ranks, **keywords)
    assert inner_steps(resumed) == list(range(7, 12))
    assert weights_of(drained) + weights_of(resumed) == by_hand([[0]] * 3)


@pytest.mark.parametrize("collective_from", [0, 6])
def test_inner_steps_may_run_collectives(cluster, collective_from):
    for replica in cluster.run(two_numbers, 2, 2, windows=4, collective_from=collective_from):
        assert "was not committed" not in replica[0].output
        assert weights_of(replica) == by_hand([[0, 1]] * 4)


def numbers(shard):
    return range(100 * shard, 100 * shard + 100)


def read(stream, **options):
    model = small_model()
    with DiLoCo(model, sgd(model), sgd(model), sync_every=4, delay=2, **options) as diloco:
        loader = Loader(diloco, Stream(2, numbers) if stream else range(200), 2, passes=1)
        for _ in diloco.steps():
            for samples in loader:
                emit("read", samples=samples.tolist())


@pytest.mark.parametrize("stream", [False, True])
def test_a_pass_has_each_sample_once(cluster, stream):
    events = [e for replica in cluster.run(read, 2, stream=stream) for e in replica.events("read")]
    assert sorted(sample for event in events for sample in event["samples"]) == list(range(200))


@on_replicas(1)
def test_a_stream_cannot_start_once_the_window_is_sent():
    model = small_model()
    with (
        DiLoCo(model, sgd(model), sgd(model), sync_every=4, delay=2) as diloco,
        pytest.raises(UsageError, match="make the Loader before the loop"),
    ):
        for step in diloco.steps():
            if step == 2:
                list(Loader(diloco, Stream(2, numbers), 2))


@on_replicas(2)
def test_a_finish_during_the_vote_applies_what_all_have_committed():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    inner, saving = sgd(model, 1), Checkpoints(scratch() / "saved", every=100)
    with DiLoCo(model, inner, sgd(model, 1), sync_every=4, delay=2, checkpoints=saving) as diloco:
        for step in diloco.steps():
            if step == 2 + me():
                break
            model.weight.grad = torch.full_like(model.weight, 1 + me())
            inner.step()
        diloco.finish()
        assert (diloco.step, model.weight.item()) == (1, -3)
        assert not diloco.is_primary or (scratch() / "saved/step-00000001").exists()


def _interrupt():
    raise KeyboardInterrupt


def leave_during_the_vote(how):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` has it ignored.
    model = small_model()
    with (
        pytest.raises(KeyboardInterrupt),
        DiLoCo(model, sgd(model), sgd(model), sync_every=4, delay=2) as diloco,
    ):
        for step in diloco.steps():
            if step == 3 and how == "in an inner step":
                raise KeyboardInterrupt
            if step == 3 and how == "by close()":
                signal.signal(signal.SIGINT, lambda *_: (diloco.close(), _interrupt()))
            if step == 3:
                threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
    assert "lightship-vote" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("how", ["in an inner step", "in the wait for the verdict", "by close()"])
def test_ctrl_c_ends_a_vote_that_waits_for_a_peer(new_cluster, how):
    cluster = new_cluster(min_replicas=2)
    stuck = cluster.start(stall, 1)
    wait([cluster.start(leave_during_the_vote, 0, how=how)])
    stuck.kill()


def stall():
    model = small_model()
    for _ in DiLoCo(model, sgd(model), sgd(model), sync_every=4).steps():
        pause()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_slow_replica_makes_fewer_inner_steps_and_weighs_less(new_cluster, ranks):
    cluster = new_cluster(min_replicas=2, balance="speed")
    fast = cluster.start(two_numbers, 0, ranks, windows=5, seconds=1)
    slow = cluster.start(two_numbers, 1, ranks, windows=5, seconds=2, pause_in=[0])
    fast[0].wait_for("inner", step=2)
    for rank in slow:
        rank.wait_for("paused")
        rank.resume()
    wait([fast, slow])
    # It learns that it is slow after two inner steps.
    made = [0, 1, *(step for step in range(3, 20) if step % WINDOW in (0, 3))]
    assert inner_steps(fast) == list(range(20)) and inner_steps(slow) == made
    assert weights_of(fast) == by_hand([[0, 1]] * 5, made={1: made})
    assert weights_of(slow) == weights_of(fast)


@pytest.mark.parametrize("delay", [0, 1, 10, 49])
@pytest.mark.parametrize("slowness", [1, 1.03, 1.5, 2, 7.3, 1000])
def test_a_slow_replica_sends_and_ends_its_windows_with_the_fastest(delay, slowness):
    pace, clock = Pace(50, delay, fragments=1), 0
    pace.fastest = 1
    for window in range(20):
        done, began, made = 0, clock, []
        while done < 50:
            made.append(done)
            pace.count(slowness)
            clock += slowness
            done += 1 + pace.skip(done + 1, pace.to_leave_out())
        assert (made[0], made[-1]) == (0, 49) and pace.share == pytest.approx(len(made) / 50)
        if slowness < 25:
            sent_at = slowness * sum(step < 50 - delay for step in made)
            assert sent_at == pytest.approx(50 - delay, abs=2 * slowness), began
            assert clock == pytest.approx(50 * (window + 1), abs=slowness)
        else:
            assert len(made) == 2
        pace.close_window()


def test_a_slow_replica_that_is_healed_weighs_by_its_new_window_alone(new_cluster):
    cluster = new_cluster(straggler_timeout="1s", balance="speed")
    keywords = {"windows": 10**6, "sync_every": 50, "fragments": 1, "delay": 0}
    fast = cluster.start(two_numbers, 0, seconds=1, **keywords)
    fast[0].wait_for("commit")
    slow = cluster.start(stall_in_a_last_inner_step, 1, **keywords)
    slow[0].wait_for("paused")
    assert 20 not in [step % 50 for step in inner_steps(slow)]  # Its heal told it that it is slow.
    fast[0].wait_for_text("was not committed")
    slow[0].resume()
    slow[0].wait_for("commit")
    for replica in (slow, fast):
        replica.kill()


def stall_in_a_last_inner_step(**keywords):
    first = []

    class FirstWindowsEnd:
        def __contains__(self, step):
            first.append(step % 50 == 49)
            return first[-1] and sum(first) == 1

    two_numbers(seconds=5, pause_in=FirstWindowsEnd(), **keywords)


def test_a_joiner_runs_a_collective_of_the_delay_on_the_same_side_of_the_vote(cluster):
    first = cluster.start(two_numbers, 0, windows=6, pause_in=[5], collective_in=3)
    first[0].wait_for("paused")
    second = cluster.start(two_numbers, 1, windows=6, collective_in=3)
    second[0].wait_for_text("waiting for the next commit")
    first[0].resume()
    wait([first, second])
    assert inner_steps(second) and "was not committed" not in first[0].output


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_last_replica_that_drains_during_its_vote_hands_its_progress_over(cluster, ranks):
    first = cluster.start(two_numbers, 0, ranks, windows=5, pause_in=[5, 6])
    first[0].wait_for("paused", step=5)
    successor = cluster.start(two_numbers, 1, ranks, windows=5, same_data=True)
    for rank in successor:
        rank.wait_for_text("waiting for the next commit")
    for rank in first:
        rank.resume()
    first[0].wait_for("paused", step=6)
    first[0].signal(signal.SIGTERM)
    for rank in first:
        rank.resume()
    wait([first, successor])
    assert first.events("end", outcome="drained")
    assert weights_of(first) + weights_of(successor) == by_hand([[0]] * 5)


def train_quantized(wire):
    model = shard(small_model().float())
    inner, outer = sgd(model, 0.02), sgd(model, 0.7, momentum=0.6)
    with DiLoCo(
        model, inner, outer, sync_every=4, fragments=2, delay=1, wire=wire, audit_every=1
    ) as diloco:
        for step in diloco.steps(40):
            inner.zero_grad()
            inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(100 * me() + step))
            (model(inputs) - 1).square().mean().backward()
            inner.step()
    emit("end", weights=shards(model))


def test_quantized_replicas_are_equal_and_near_exact_ones(new_cluster):
    def weights(wire):
        ends = [r.events("end")[0] for r in new_cluster().run(train_quantized, 3, 2, wire=wire)]
        assert ends[0]["weights"] == ends[1]["weights"] == ends[2]["weights"]
        return torch.tensor(ends[0]["weights"])

    exact = weights("widen")
    int8, int4 = ((weights(wire) - exact).abs().max() for wire in ("int8", "int4"))
    assert 0 < int8 < int4 < 0.01


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"delay": 2}, "from 0 to 1"),
        ({"delay": -1}, "from 0 to 1"),
        ({"delay": 0.5}, "delay"),
        ({"blend": 1.5}, "from 0 to 1"),
        ({"blend": float("nan")}, "blend"),
        ({"wire": "int2"}, "'int4'"),
        ({"balance": "fast"}, "'speed'"),
    ],
)
def test_a_bad_argument_is_refused_before_connecting(keywords, message):
    model = small_model()
    with pytest.raises(UsageError, match=message):
        DiLoCo(model, sgd(model), sgd(model), sync_every=4, fragments=2, **keywords)
