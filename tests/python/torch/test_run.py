"""What the adapters for training frameworks share. It needs none of those frameworks."""

import importlib.metadata
import itertools
import random
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from cluster import on_replicas
from lightship import StateError, UsageError
from lightship.torch import _run_directory
from lightship.torch._frameworks import require
from lightship.torch._run import Listener, Run
from trainer import emit
from training import scratch, sgd, small_model

SAMPLES = Path(__file__).parent / "data/run-v1"


class Numbers(IterableDataset):
    def __iter__(self):
        return iter(range(100))


class Uneven:
    """Batches of several sizes, in an order from Python's own generator."""

    def __len__(self):
        return 5

    def __iter__(self):
        numbers = random.sample(range(15), 15)
        return iter([numbers[:1], numbers[1:3], numbers[3:6], numbers[6:10], numbers[10:]])


def make_run(loader, **options):
    model = small_model()
    listener = Listener(lambda _: None, lambda: None)
    keywords = {"accumulation": 3, "state": {}, "scaler": None, "op": "sum", "options": options}
    return Run(model, [sgd(model)], loader, listener, **keywords)


def read(run, steps):
    while run.progress.step < steps and run.begin():
        batches = [batch.data.tolist() for batch in run.batches()]
        if run.commit():
            emit("read", epoch=run.progress.epoch, batches=batches)
            yield batches


def read_uneven():
    random.seed()
    torch.seed()
    list(read(make_run(DataLoader(range(15), batch_sampler=Uneven())), 6))


def test_replicas_that_are_seeded_apart_share_each_epoch_of_any_sampler(cluster):
    replicas = cluster.run(read_uneven, 2)
    orders = []
    for epoch in range(3):
        steps = [step for each in replicas for step in each.events("read", epoch=epoch)]
        orders.append(sorted((batch for step in steps for batch in step["batches"]), key=len))
        assert sorted(number for batch in orders[-1] for number in batch) == [*range(15)]
    assert orders[0] != orders[1] != orders[2]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("indexed", [[6, 7], [8, 9]]), ("streamed", [[18, 19], [20, 21], [22, 23]])],
)
@on_replicas(1)
def test_a_record_of_format_1_resumes(kind, expected):
    run = make_run(DataLoader(range(10) if kind == "indexed" else Numbers(), 2))
    assert _run_directory.load(run, SAMPLES / kind)
    assert (run.progress.step, run.progress.seed, run.replica.step) == (3, 7, 3)
    assert list(read(run, 4)) == [expected]


@on_replicas(1)
def test_a_directory_appears_whole_and_keeps_the_users_files():
    run, target = make_run(DataLoader(range(10), 2)), scratch() / "saved here"

    def fail(folder):
        (folder / "weights").write_text("half")
        raise OSError("the disk is full")

    with pytest.raises(OSError):
        _run_directory.save(run, target, fail)
    assert not target.exists()
    for step in (1, 2):
        list(read(run, step))
        _run_directory.save(run, target, lambda to, n=step: (to / "weights").write_text(f"{n}"))
        _run_directory.save(run, target, fail)  # It is there already.
        (target / f"notes-{step}").touch()
    assert (target / "weights").read_text() == "2" and (target / "notes-1").exists()
    assert not list(scratch().rglob(".unfinished*"))
    run.progress.step = 1  # As on a replica that was cut off then, and saves as it leaves.
    assert not _run_directory.save(run, target, fail)


@on_replicas(1)
def test_refusals():
    loader = DataLoader(range(10), 2)
    with pytest.raises(UsageError, match="batches_per_replica cannot be set"):
        make_run(loader, batches_per_replica=2)
    with pytest.raises(UsageError, match="has no len"):
        make_run(DataLoader(range(10), 2, sampler=itertools.count()), replica="endless")
    run = make_run(loader)
    with pytest.raises(UsageError, match="begun a training run already"):
        make_run(loader)
    assert not _run_directory.load(run, scratch())
    for text, cause in [("{", "cannot resume"), ("[]", "damaged"), ('{"format": 2}', "upgrade")]:
        (scratch() / _run_directory.RECORD).write_text(text)
        with pytest.raises(StateError, match=cause):
            _run_directory.load(run, scratch())


def test_an_adapter_names_the_remedy_at_import(monkeypatch):
    hooks = {"json": ["JSONDecoder.decode"]}
    with pytest.raises(ImportError, match=r"needs the package absent; pip install 'lightship\["):
        require("absent", "1.2", "1.10", hooks)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "1.9.3.dev0")
    require("framework", "1.2", "1.10", hooks)
    with pytest.raises(ImportError, match=r"needs json\.JSONDecoder\._gone, which framework 1\.9"):
        require("framework", "1.2", "1.10", {"json": ["JSONDecoder._gone"]})
    with pytest.raises(ImportError, match="cannot use framework"):
        require("framework", "1.10", "1.11", hooks)
    with pytest.warns(RuntimeWarning, match="has been tested with"):
        require("framework", "1.2", "1.8", hooks)


def save_a_step(text):
    run = make_run(DataLoader(range(10), 2), seed=0)
    list(read(run, 1))
    _run_directory.save(run, scratch() / "saved", lambda to: (to / "weights").write_text(text))
    emit("record", record=run.state_dict())


def test_another_job_replaces_a_checkpoint_of_the_same_step(new_cluster):
    first, second = new_cluster(), new_cluster()
    first.run(save_a_step, text="old")
    one, other = second.run(save_a_step, 2, text="new")
    assert (second.scratch / "saved/weights").read_text() == "new"
    assert one.events("record") == other.events("record")


@on_replicas(1)
def test_a_resume_with_another_batch_size_goes_on_from_the_same_sample():
    run = make_run(DataLoader(range(10), 1))
    _run_directory.load(run, SAMPLES / "indexed")
    assert list(read(run, 4)) == [[[6], [7], [8]]]


@on_replicas(2)
def test_a_stop_is_no_update_even_if_a_failover_loses_the_metrics():
    run = make_run(DataLoader(range(10), 2))
    with mock.patch.object(type(run.replica), "metrics", {}):
        assert len(list(read(run, 2))) == 2
        run.stop()
        assert run.begin() and not run.commit()
    assert run.finished and run.progress.step == 2
