"""Streams of Hugging Face `datasets`, over local files. `scripts/acceptance streams` runs these."""

import itertools
import json
import random

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from datasets.distributed import split_dataset_by_node

from cluster import on_replicas
from fork_server import ForkServer
from lightship import LightshipError, UsageError
from lightship.torch import Loader, Replica, Stream
from lightship.torch._shard_reader import ShardReader
from streams import bounds, check_through_kills, keep_ledger, note_read
from training import scratch, sgd, small_model

TOTAL = 100_000
FEATURES = datasets.Features(number=datasets.Value("int64"), text=datasets.Value("string"))


@pytest.fixture(scope="module")
def fork_server():
    server = ForkServer(modules=["datasets"])
    yield server
    server.close()


def write(folder, kind, total, shards=16):
    for index, (start, stop) in enumerate(itertools.pairwise(bounds(total, shards))):
        rows = [{"number": n, "text": "word " * (n % 7)} for n in range(start, stop)]
        path = folder / f"part-{index:02}.{kind}"
        if kind == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=37)
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def load(folder, kind):
    files = sorted(map(str, folder.glob(f"part-*.{kind}")))
    options = {"chunksize": 2000} if kind == "json" else {}
    return datasets.load_dataset(kind, data_files=files, split="train", streaming=True, **options)


def counted(row):
    note_read()
    return row


def train(kind, shuffled, total, **keywords):
    dataset = load(scratch(), kind).map(counted)
    keep_ledger(dataset.shuffle(seed=1) if shuffled else dataset, total, **keywords)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("kind", "shuffled", "workers"),
    [("parquet", False, 0), ("json", False, 2), ("parquet", True, 1)],
)
def test_kills_and_a_resume_give_the_run_without_faults(
    new_cluster, tmp_path, kind, shuffled, workers
):
    write(tmp_path, kind, TOTAL)
    keywords = {"kind": kind, "shuffled": shuffled, "num_workers": workers, "batch_size": 64}
    firsts = check_through_kills(new_cluster, train, TOTAL, 30, **keywords)
    assert shuffled or max(event["reads"] for event in firsts) <= 64 * 10


def tokens(batch):
    return {"ids": [[n] * (n % 5) for n in batch["number"]]}


def regrouped(batch):
    return {"number": [n for n in batch["number"] for _ in range(n % 3)]}


PIPELINES = {
    "plain": lambda d: d,
    "map": lambda d: d.map(lambda row, n: {"place": n}, with_indices=True),
    "batched map": lambda d: d.map(regrouped, batched=True, batch_size=10, remove_columns="text"),
    "two batched maps": lambda d: (
        d.select_columns("number")
        .map(regrouped, batched=True, batch_size=10)
        .map(regrouped, batched=True, batch_size=7)
    ),
    "filter": lambda d: d.filter(lambda row: row["number"] % 3),
    "batched filter": lambda d: d.filter(lambda b: [n % 9 < 2 for n in b["number"]], batched=True),
    "torch": lambda d: d.select_columns("number").with_format("torch"),
    "torch, batched map": lambda d: (
        d.select_columns("number").with_format("torch").map(regrouped, batched=True, batch_size=10)
    ),
    "arrow, batched map": lambda d: (
        d.with_format("arrow")
        .map(lambda t: t.slice(1), batched=True, batch_size=10)
        .with_format(None)
    ),
    "cast": lambda d: d.cast_column("number", datasets.Value("int32")),
    "skip and take": lambda d: d.skip(20).take(300),
    "concatenated": lambda d: datasets.concatenate_datasets([d, d.take(90)]),
    "interleaved": lambda d: datasets.interleave_datasets([d, d.skip(9)], [0.3, 0.7], seed=1),
    "shuffled": lambda d: d.shuffle(seed=1, buffer_size=20),
    "repeated": lambda d: d.repeat(2),
    "in batches": lambda d: d.batch(3),
}


@pytest.mark.parametrize("kind", ["parquet", "json", "generator"])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_shard_that_moves_again_and_again_gives_the_same_samples(tmp_path, kind, pipeline):
    write(tmp_path, kind, 600, shards=2)
    if kind == "generator":
        rows = [{"number": n, "text": ""} for n in range(600)]
        dataset = datasets.IterableDataset.from_generator(lambda: iter(rows), FEATURES)
    else:
        dataset = load(tmp_path, kind)
    stream = Stream.from_dataset(PIPELINES[pipeline](dataset))
    assert stream.open.has_cursor or pipeline not in ("plain", "map", "filter", "torch")

    def read(lengths):
        samples, mark = [], b""
        for length in lengths:
            reader = ShardReader(stream, 0, 1, seed=0, mark=mark, mark_every=1)
            assert reader.position <= len(samples)
            stop = len(samples) + length
            while reader.position < stop and reader.has_more():
                number, sample = reader.position, reader.take()
                samples += [str(sample)] if number == len(samples) else []
            if not reader.has_more():
                break
            mark = reader.mark() or mark
        return samples

    whole = read([10**6])
    for seed in range(3):
        chance = random.Random(seed)
        assert len(whole) > 20 and read(iter(lambda c=chance: c.randint(1, 40), 0)) == whole


def raising(row):
    if row["number"] == 599:
        raise KeyError("a bad row")
    return row


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["parquet", "json"])
@on_replicas(1)
def test_an_error_names_the_shard(kind, workers):
    write(scratch(), kind, 600, shards=3)
    model, dataset = small_model(), load(scratch(), kind)
    with Replica(model, sgd(model)) as replica:

        def fails(name, dataset, error):
            stream = Stream.from_dataset(dataset, name=name)
            loader = Loader(replica, stream, 50, num_workers=workers, passes=1)
            with pytest.raises(LightshipError, match=error):
                for _ in replica.steps():
                    list(loader)
                    assert replica.commit()

        fails("raising", dataset.map(raising), rf"of shard 2 \(.*part-02.{kind}.*a bad row")
        (scratch() / f"part-01.{kind}").write_text("damaged")
        fails("damaged", dataset, rf"sample 0 of shard 1 \(.*part-01.{kind}")
        (scratch() / f"part-01.{kind}").unlink()
        fails("missing", dataset, rf"shard 1 \(.*part-01.{kind}.*FileNotFoundError")


@on_replicas(2)
def test_a_dataset_is_packed_and_evaluated():
    folder = scratch() / str(random.SystemRandom().random())
    folder.mkdir()
    write(folder, "parquet", 600, shards=3)
    dataset = load(folder, "parquet").map(tokens, batched=True, remove_columns=["number", "text"])
    model = small_model()
    with Replica(model, sgd(model)) as replica:
        assert replica.start_step() and replica.commit()
        stream = Stream.from_dataset(dataset, pack=16, pad=0, shuffle_buffer=50)
        totals = replica.evaluate(stream, lambda batch: {"sum": batch["ids"].sum()}, 4)
        assert totals == {"sum": sum(n * (n % 5) for n in range(600))}


def test_datasets_that_would_differ_between_replicas(tmp_path):
    write(tmp_path, "json", 600)
    dataset = load(tmp_path, "json")
    with pytest.raises(UsageError, match="split_dataset_by_node"):
        Stream.from_dataset(split_dataset_by_node(dataset, 0, 2))
    with pytest.raises(UsageError, match="pick a split"):
        Stream.from_dataset(datasets.IterableDatasetDict(train=dataset))
    for seed, descriptions in ((1, 1), (None, 2)):
        assert len({str(Stream.from_dataset(dataset.shuffle(seed))) for _ in "ab"}) == descriptions
