"""The rules of streams, with no job: plans, shard readers and packing."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from lightship import LightshipError
from lightship.torch import Stream
from lightship.torch._shard_reader import ShardReader
from lightship.torch._stream_batches import _Fetcher, _Request
from lightship.torch._stream_plan import Seat, Span, StreamPlan
from streams import Numbers


def stream_of(lengths, **options):
    return Stream(len(lengths), lambda n: Numbers([(n, i) for i in range(lengths[n])]), **options)


def read(fetcher, plan, seat, size):
    """The samples, and the span if there is one."""
    if (reading := plan.reading(seat)) is None:
        return [], None
    data, _, account = fetcher[_Request(reading, size, 1, 0, 3)]
    if not account.runs:
        return [], None
    first, last = account.runs[0], account.runs[-1]
    return data or [], Span(first.place, first.start, last.place, last.stop, account.mark)


def reloaded(plan, shards):
    copy = StreamPlan(shards)
    copy.load(json.loads(json.dumps(plan.save())))
    return copy


@pytest.mark.parametrize("seed", range(4))
def test_random_jobs_commit_each_sample_once_in_each_pass(seed):
    chance = random.Random(seed)
    for _ in range(40):
        lengths = [chance.choice([0, 1, 3, 10, 40]) for _ in range(chance.randint(0, 8))] + [5]
        stream = stream_of(lengths, shuffle_buffer=chance.choice([0, 4]))
        passes, seen = chance.randint(1, 3), Counter()
        everything = [(n, i) for n, length in enumerate(lengths) for i in range(length)]
        plan = StreamPlan(len(lengths))
        plan.seat(chance.randint(1, 6), 1)
        plan = plan.limited(passes)
        fetchers = [_Fetcher(stream, None, seed, list) for _ in range(3)]
        for _ in range(2000):
            size, spans = chance.randint(1, 7), {}
            # Some of these seats have just joined, and some die before the commit.
            for slot in range(plan.slots + chance.choice([0, 0, 0, 3])):
                samples, span = read(chance.choice(fetchers), plan, Seat(0, slot), size)
                if span and chance.random() < 0.8:
                    spans[Seat(0, slot)] = span
                    seen.update(samples)
            plan.commit(spans)
            plan.seat(plan.slots if chance.random() < 0.8 else chance.randint(1, 12), 1)
            plan = reloaded(plan, len(lengths))
            assert min(seen[sample] for sample in everything) >= min(plan.current_pass, passes)
            if plan.current_pass >= passes:
                break
        assert seen == dict.fromkeys(everything, passes)


@pytest.mark.parametrize("lengths", [[5, 500], [0, 9], [30], [1] * 50, [3, 70, 0, 20, 9, 200]])
@pytest.mark.parametrize("slots", [2, 5])
def test_batches_are_full_and_no_shard_is_read_more_often_for_being_short(lengths, slots):
    plan, seen = StreamPlan(len(lengths)), Counter()
    plan.seat(slots, 2)
    fetcher = _Fetcher(stream_of(lengths), None, None, list)
    while plan.current_pass < 10:
        batches = {seat: read(fetcher, plan, seat, 2) for seat in plan._seats()}
        assert all(len(samples) == 2 for samples, _ in batches.values())
        seen.update(sample for samples, _ in batches.values() for sample in samples)
        plan.commit({seat: span for seat, (_, span) in batches.items()})
    assert min(seen.values()) >= 10 and max(seen.values()) <= 10 + 2 * len(lengths) + 4


@pytest.mark.parametrize("seed", range(20))
def test_in_the_last_pass_all_ranks_of_a_batch_have_samples_or_none_has(seed):
    chance = random.Random(seed)
    lengths = [chance.choice([0, 3, 50, 300]) for _ in range(chance.randint(0, 12))] + [20]
    plan, seen = StreamPlan(len(lengths)), Counter()
    plan.seat(slots := chance.randint(1, 4), 3)
    plan = plan.limited(1)
    fetcher = _Fetcher(stream_of(lengths), None, None, list)
    while plan.current_pass < 1:
        batches = {seat: read(fetcher, plan, seat, 2) for seat in plan._seats()}
        for slot in range(slots):
            assert {len(batches[Seat(rank, slot)][0]) for rank in range(3)} in ({0}, {2})
        seen.update(sample for samples, _ in batches.values() for sample in samples)
        plan.commit({seat: span for seat, (_, span) in batches.items() if span})
    assert len(seen) == sum(lengths) and seen.total() - len(seen) <= slots * 6 * 3


def test_a_plan_is_saved_as_in_earlier_releases():
    """A checkpoint with these cursors has to go on with these samples, whatever changes here."""
    stream = Stream(3, documents, shuffle_buffer=16, pack=4)
    plan = StreamPlan(3)
    plan.load(json.loads((Path(__file__).parent / "data/stream-plan-v1.json").read_text()))
    fetcher = _Fetcher(stream, 1, 1, torch.stack)
    rows = [fetcher[_Request(plan.reading(Seat(0, n)), 1, 1, 0, 2)].data.tolist() for n in (0, 1)]
    assert rows == [[[5325, 5326, 5327, 5328]], [[1801, 2000, 2001, 2002]]]


def drain(reader):
    rows = []
    while reader.has_more():
        row = reader.take()
        reader.has_more()
        rows.append((row, reader.mark()))
    return rows


def documents(_):
    chance = random.Random(1)
    lengths = [chance.choice([0, 1, 2, 5, 30]) for _ in range(200)]
    return Numbers([[100 * n + i for i in range(length)] for n, length in enumerate(lengths)])


@pytest.mark.parametrize("buffer", [0, 16])
@pytest.mark.parametrize("pack", [None, 1, 7, 50])
def test_a_reader_goes_on_exactly_from_any_of_its_marks(buffer, pack):
    stream = Stream(1, documents, shuffle_buffer=buffer, pack=pack, pad=pack and -1)

    def rows_from(mark):
        reader = ShardReader(stream, 0, 0, seed=1, mark=mark, mark_every=3)
        return reader.position, [(torch.as_tensor(row).tolist(), m) for row, m in drain(reader)]

    _, whole = rows_from(b"")
    tokens = sorted(token for row, _ in whole for token in row if token >= 0)
    assert tokens == [token for document in documents(0) for token in document]
    assert pack is None or {len(row) for row, _ in whole} == {pack}
    marks = {mark: position for position, (_, mark) in reversed([*enumerate(whole, 1)])}
    assert len(marks) > 10
    for mark, position in marks.items():
        start, rest = rows_from(mark)
        assert start <= position and [row for row, _ in rest] == [row for row, _ in whole[start:]]


def test_each_pass_shuffles_anew_within_the_buffer():
    stream = Stream(1, lambda _: range(100), shuffle_buffer=30)
    orders = [[n for n, _ in drain(ShardReader(stream, 0, turn, seed=0))] for turn in range(2)]
    assert orders[0] != orders[1]
    for order in orders:
        assert [sorted(order[at : at + 30]) for at in range(0, 100, 30)] == [
            [*range(at, min(100, at + 30))] for at in range(0, 100, 30)
        ]


def test_a_sample_draws_the_same_numbers_wherever_its_reader_started():
    class Noisy(Numbers):
        def __iter__(self):
            return (torch.rand(()).item() for _ in super().__iter__())

    stream = Stream(1, lambda _: Noisy(range(20)))
    whole = drain(ShardReader(stream, 0, 0, seed=4, mark_every=5))
    rest = drain(ShardReader(stream, 0, 0, seed=4, mark=whole[9][1]))
    assert [n for n, _ in rest] == [n for n, _ in whole[10:]] and len(dict(whole)) == 20


def packed(samples, **options):
    return [
        row for row, _ in drain(ShardReader(Stream(1, lambda _: samples, **options), 0, 0, seed=0))
    ]


def test_packing_takes_dicts_and_bytes_and_pads_or_drops_the_rest():
    samples = [{"ids": b"abc", "mask": [1, 1, 1]}, {"ids": torch.tensor([7, 8]), "mask": [1, 1]}]
    rows = packed(samples, pack=4, pad={"ids": 9, "mask": 0})
    assert [{key: column.tolist() for key, column in row.items()} for row in rows] == [
        {"ids": [97, 98, 99, 7], "mask": [1, 1, 1, 1]},
        {"ids": [8, 9, 9, 9], "mask": [1, 0, 0, 0]},
    ]
    assert len(packed(samples, pack=4)) == 1


@pytest.mark.parametrize(
    ("samples", "error"),
    [
        ([[1], "text"], "sample 1 of shard 0.*the sample is a str"),
        ([3], "the sample is a int"),
        ([{"ids": [1], "text": "a"}], "the sample's 'text' is a str"),
        ([{"ids": [1], "mask": [1, 1]}], "one length"),
        ([{"ids": [1]}, {"mask": [1]}], "the sample before"),
        ([{"mask": [1]}], "pad has no value for 'mask'"),
    ],
)
def test_what_cannot_be_packed_is_named(samples, error):
    with pytest.raises(LightshipError, match=error):
        packed(samples, pack=4, pad={"ids": 0})
