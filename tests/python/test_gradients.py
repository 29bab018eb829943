"""GradientSync with gradients that move, go missing and change in number, and the norms."""

import math
import weakref

import numpy as np
import pytest

from lightship import PeerError, UsageError
from lightship._collectives import Group
from lightship._gradients import Gradient, GradientSync, clip_global_norm


def declare(sync, *names):
    sync.set_gradients(Gradient(name, 4, "float64") for name in names)


def received(sync):
    return {name: np.from_dlpack(flat).tolist() for name, flat in sync.take_received().items()}


def test_new_memory_in_every_step_is_reduced_and_then_let_go(job):
    def run(manager, index):
        sync = GradientSync(manager, bucket_bytes=1)
        declare(sync, "early", "late")
        for step in manager.steps(3):
            early, late = np.arange(4.0).reshape(2, 2) * index, np.full(4, step + 2.0 * index)
            sync.ready("early", early.T)
            assert sync.commit({"early": early, "late": late})
            assert (early.tolist(), late.tolist()) == ([[0, 0.5], [1, 1.5]], [step + 1] * 4)
            alive = weakref.ref(late)
            del late
            assert alive() is None

    job.on_threads(run, 2)


def test_a_gradient_is_received_only_if_somebody_produced_it(job):
    def run(manager, index):
        sync = GradientSync(manager)
        declare(sync, "a", "b", "c")
        assert manager.start_step()
        sync.add_weight([30, 10][index])
        assert sync.commit({"ab"[index]: np.full(4, 80.0), "c": None})
        assert [sync.used(name) for name in "abc"] == [True, True, False]
        return received(sync)

    assert job.on_threads(run, 2) == [{"b": [2] * 4}, {"a": [2] * 4}]


def test_kept_gradients_survive_a_new_list_and_need_no_array(job):
    def run(manager, index):
        sync = GradientSync(manager, op="sum")
        declare(sync, "a", "b", "gone")
        assert manager.start_step()
        (mine,) = sync.batches()
        if index == 1:
            return manager.close()
        first = {name: np.full(4, 10.0) for name in ("a", "b", "gone")}
        assert not sync.commit(first)
        assert not first["a"].any()

        declare(sync, "new", "b", "a")
        assert manager.start_step()
        assert sync.batches() == [1 - mine]
        second = {"a": np.ones(4), "new": np.ones(4)}
        assert sync.commit(second)
        return second["a"][0], second["new"][0], received(sync)

    assert job.on_threads(run, 2, global_batches=2, min_replicas=1)[0] == (11, 1, {"b": [10] * 4})


@pytest.mark.parametrize(
    ("mistake", "why"),
    [
        (lambda sync: sync.ready("a", np.ones(5)), '"a": it is now 5 x fp64'),
        (lambda sync: sync.ready("a", np.ones(4, "float32")), "4 x fp32"),
        (lambda sync: sync.ready("a", np.frombuffer(bytes(32))), "'a': the array is read-only"),
        (lambda sync: sync.ready("z", np.ones(4)), "no gradient"),
        (lambda sync: sync.unused("z"), "no gradient"),
        (lambda sync: [sync.ready("a", np.ones(4)) for _ in "12"], "twice"),
        (lambda sync: [sync.ready(name, one) for one in [np.ones(4)] for name in "ab"], "share"),
    ],
)
def test_a_mistake_is_raised_by_commit_and_spoils_one_step(manager, mistake, why):
    sync = GradientSync(manager)
    declare(sync, "a", "b")
    assert manager.start_step()
    mistake(sync)
    with pytest.raises(UsageError, match=why):
        sync.commit()
    assert (manager.start_step(), manager.step) == (True, 0)
    assert sync.commit({"a": np.ones(4)})


def test_commit_is_the_only_way_until_it_is_closed(manager):
    sync = GradientSync(manager)
    declare(sync, "a")
    with pytest.raises(UsageError, match="outside a step"):
        sync.commit()
    assert manager.start_step()
    with pytest.raises(UsageError, match=r"call commit\(\) in its place"):
        manager.should_commit()
    assert sync.commit()
    sync.close()
    assert manager.start_step()
    assert manager.should_commit()


def test_a_step_left_half_way_does_not_leak_into_the_next(manager):
    sync = GradientSync(manager, bucket_bytes=1)
    declare(sync, "a", "b")
    for _ in manager.steps():
        sync.ready("a", np.full(4, 9.0))
        break
    for _ in manager.steps(1):
        gradient = np.ones(4)
        assert sync.commit({"a": gradient})
    assert gradient.tolist() == [1] * 4


def test_norms_span_the_shards_and_count_a_whole_array_once(job):
    def run(manager, index):
        assert manager.start_step()
        groups = [Group(manager, "replica")]
        shards = [[np.array([3.0, 9.0, 0.0])[::2]], [np.array([-12.0])], []][index]
        whole = np.array([4.0])
        assert clip_global_norm(shards, math.inf, math.inf, groups) == 12
        counted, uncounted = ([*shards, whole], []) if index == 0 else (shards, [whole])
        assert clip_global_norm(counted, 6.5, 2, groups, uncounted=uncounted) == 13
        assert manager.should_commit()
        return [array.tolist() for array in (*shards, whole)]

    assert job.on_threads(run, 1, ranks=3) == [[[1.5, 0], [2]], [[-6], [2]], [[2]]]
    assert clip_global_norm([], math.inf) == 0


def test_a_rank_with_a_bad_array_still_takes_part_in_the_norm(job):
    def run(manager, index):
        assert manager.start_step()
        with pytest.raises([PeerError, UsageError][index]):
            clip_global_norm(
                [[np.ones(1), "text"][index]], math.inf, 2, [Group(manager, "replica")]
            )
        manager.should_commit()

    job.on_threads(run, 1, ranks=2)
