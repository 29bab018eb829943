"""Collectives on NumPy arrays and plain buffers, and their Work."""

import array
import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from lightship import PeerError, UsageError

LAYOUTS = {
    "dense": lambda a: a,
    "transposed": lambda a: a.transpose(2, 0, 1),
    "stepped": lambda a: a[::2, 1:, ::3],
    "reversed": lambda a: a[::-1, :, ::-2],
    "offset": lambda a: a[2],
    "column": lambda a: a[:, 1, 2],
    "0-dim": lambda a: a[1, 1, 1, ...],
    "empty": lambda a: a[:0, ::2],
}


def numbers(seed, dtype="float32"):
    return np.random.default_rng(seed).integers(0, 20, (4, 3, 5)).astype(dtype)


def in_one_step(job, count, body, **options):
    def run(manager, _):
        assert manager.start_step()
        body(manager, manager.process_group.rank)
        assert manager.should_commit(), manager.last_error

    job.on_threads(run, count, **options)


def test_every_operation_and_type_matches_numpy(job):
    reductions = {"sum": np.sum, " AVG ": np.mean, "Max": np.max, "min": np.min}

    def body(manager, rank):
        for dtype in ("float16", "float32", "float64", "int32", "int64", "uint8"):
            for op, reduce in reductions.items():
                mine = numbers(rank, dtype)
                assert manager.allreduce(mine, op).wait()
                everyone = [numbers(seed, "float64") for seed in range(3)]
                assert_array_equal(mine, reduce(everyone, axis=0).astype(dtype))
        flags = np.array([rank == 1, False])
        assert manager.allreduce(flags, "max").wait()
        assert flags.tolist() == [True, False]

    in_one_step(job, 3, body)


def test_an_average_divides_by_the_weights(job):
    def body(manager, rank):
        total = np.array([[30.0], [400.0], [0.0]][rank])
        assert manager.allreduce(total, "avg", weight=[10, np.int64(90), 0][rank]).wait()
        assert total[0] == pytest.approx(4.3)

    in_one_step(job, 3, body)


def test_any_layout_is_reduced_in_place_and_its_neighbours_are_untouched(job):
    def body(manager, rank):
        for dtype in ("float16", "float32", "float64", "uint8"):
            for view in LAYOUTS.values():
                mine, expected = numbers(rank, dtype), numbers(rank, dtype)
                view(expected)[...] += view(numbers(1 - rank, dtype))
                assert manager.allreduce(view(mine)).wait()
                assert_array_equal(mine, expected)

    in_one_step(job, 2, body)


def test_ranks_may_differ_in_layout_and_alignment(job):
    def body(manager, rank):
        misaligned = np.frombuffer(bytearray(241), "float32", offset=1).reshape(4, 3, 5)
        mine = [misaligned, np.empty((4, 3, 5), "float32", order="F")][rank]
        mine[...] = numbers(rank)
        assert manager.allreduce(mine).wait()
        assert_array_equal(mine, numbers(0) + numbers(1))

    in_one_step(job, 2, body)


@pytest.mark.parametrize("way", ["done", "later work", "commit", "await"])
def test_a_staged_result_is_back_however_the_caller_learns_of_it(job, way):
    async def awaited(work):
        return await work

    def run(manager, index):
        assert manager.start_step()
        mine = numbers(index)
        work = manager.allreduce(mine.T)
        if way == "done":
            while not work.done():
                pass
        elif way == "later work":
            assert manager.process_group.barrier().wait()
        elif way == "await":
            assert asyncio.run(awaited(work))
        else:
            del work
            assert manager.should_commit()
        assert_array_equal(mine, numbers(0) + numbers(1))

    job.on_threads(run, 2)


def test_the_other_collectives(job):
    def body(manager, rank):
        group = manager.process_group
        assert group.size == 3

        gathered = np.zeros((2, 3), "int16").T
        assert group.allgather(gathered, np.broadcast_to(np.int16(rank), 2)).wait()
        assert gathered.tolist() == [[0, 0], [1, 1], [2, 2]]

        whole, part = np.arange(6.0) * (rank + 1), np.zeros(4)[::2]
        whole.flags.writeable = False
        assert group.reduce_scatter(part, whole, "avg").wait()
        assert part.tolist() == [4 * rank, 4 * rank + 2]

        value = np.full(2, rank + 1j, "complex128")[::-1]
        assert group.broadcast(value, root=2).wait()
        assert value.tolist() == [2 + 1j, 2 + 1j]

        plain = array.array("d", [rank])
        assert group.allreduce(plain).wait()
        assert plain[0] == 3
        assert group.barrier().wait()

    in_one_step(job, 3, body)


def test_the_lane_and_the_replica_are_different_groups(job):
    def run(manager, index):
        assert manager.start_step()
        across, inside = np.array([10**index]), np.array([10**index])
        assert manager.process_group.allreduce(across).wait()
        assert manager.replica_group.allreduce(inside).wait()
        assert manager.should_commit()
        assert (manager.replica_group.rank, manager.ranks_per_replica) == (manager.rank, 2)
        return across[0], inside[0]

    assert job.on_threads(run, 2, ranks=2) == [(101, 11), (1010, 11), (101, 1100), (1010, 1100)]


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ((np.frombuffer(bytes(8)),), "read-only"),
        ((bytes(8),), "read-only"),
        ((np.lib.stride_tricks.as_strided(np.zeros(4), (3, 2), (8, 8)),), "share memory"),
        (([1.0, 2.0],), "list is not an array"),
        ((None,), "NoneType is not an array"),
        ((np.zeros(2, ">f4"),), "byte order"),
        ((np.zeros(2, object),), "not an array of numbers"),
        ((np.zeros(2, "int8"),), "type is int8"),
        ((np.zeros(2, "complex64"),), "type is complex64"),
        ((np.zeros(2), "product"), "one of 'sum'"),
        ((np.zeros(2), "sum", 2), "a weight was given"),
        ((np.zeros(2), "avg", -1), "not negative"),
    ],
)
def test_a_mistake_gives_a_work_that_raises_and_vetoes_the_step(manager, arguments, why):
    assert manager.start_step()
    work = manager.allreduce(*arguments)
    assert work.done()
    assert isinstance(work.error, UsageError)
    with pytest.raises(UsageError, match=why):
        work.wait()
    assert not manager.should_commit()
    assert why in manager.last_error


def test_there_is_a_work_before_the_first_step_between_steps_and_after_close(manager, caplog):
    early = manager.allreduce(np.ones(1))
    assert "refused" in caplog.text
    with pytest.raises(UsageError, match=r"call start_step\(\) first"):
        early.wait()
    assert manager.start_step()
    assert manager.should_commit()
    assert manager.allreduce(np.ones(1)).wait()
    manager.close()
    late = manager.allreduce(np.ones(1))
    with pytest.raises(UsageError, match="closed"):
        late.wait()


def test_a_peers_mistake_is_false_and_not_an_exception(job):
    def run(manager, index):
        assert manager.start_step()
        work = manager.allreduce(np.ones(2) if index == 0 else "text")
        if index == 0:
            assert work.wait() is False
            assert isinstance(work.error, PeerError)
        assert not manager.should_commit()
        assert "str is not an array" in manager.last_error

    job.on_threads(run, 2)


def test_ranks_that_disagree_are_told_how_and_go_on(job):
    def run(manager, index):
        assert manager.start_step()
        assert manager.allreduce(np.ones(4 + 4 * index, "float32")).wait() is False
        assert not manager.should_commit()
        assert "4 x fp32" in manager.last_error
        assert "8 x fp32" in manager.last_error
        assert manager.start_step()
        assert manager.should_commit()

    job.on_threads(run, 2)


def against_a_late_peer(job, body):
    """`body` starts an allreduce of 1,000 ones, which runs until it calls its second argument."""
    released = threading.Event()

    def run(manager, index):
        assert manager.start_step()
        if index == 0:
            try:
                body(manager, released.set)
            finally:
                released.set()
        else:
            released.wait()
            assert manager.allreduce(np.ones(1000)).wait()
        assert manager.should_commit()

    job.on_threads(run, 2)


def test_a_wait_times_out_and_can_be_repeated(job):
    def body(manager, release):
        work = manager.allreduce(np.ones(1000))
        for timeout in (0, 0.01, "70 ms"):
            with pytest.raises(TimeoutError):
                work.wait(timeout)
        assert (work.done(), work.error) == (False, None)
        release()
        assert work.wait(100)

    against_a_late_peer(job, body)


def test_an_array_lives_exactly_as_long_as_its_collective(job):
    def body(manager, release):
        values = np.ones(1000)
        alive = weakref.ref(values)
        manager.allreduce(values)
        del values
        gc.collect()
        assert alive() is not None
        body.alive = alive
        release()

    against_a_late_peer(job, body)
    assert body.alive() is None


def test_awaiting_leaves_the_loop_free_and_survives_a_cancellation(job):
    async def main(manager, release):
        values = np.ones(1000)
        work = manager.allreduce(values)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(work, 0.01)
        asyncio.get_running_loop().call_later(0.01, release)
        assert await work is True
        assert values.tolist() == [2] * 1000

    against_a_late_peer(job, lambda *arguments: asyncio.run(main(*arguments)))
