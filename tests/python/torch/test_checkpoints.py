"""Checkpoints on disk, and resuming after the whole job has died."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from cluster import wait
from lightship.torch import Checkpoints, DiLoCo, Loader, Replica
from trainer import emit, pause
from training import die, losses, report_commit, rows, scratch, sgd, shard, small_model, whole

SAMPLES = Path(__file__).parent / "data"


def train(steps, folder="saved", pause_at=None, die_in=None, full_at=None, width=None, extra=False):
    model = shard(small_model() if width is None else torch.nn.Linear(3, width))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7])
    notes = {"history": np.zeros(2), "rank": os.environ["RANK"]}
    state = {"scheduler": scheduler} | ({"extra": torch.zeros(1)} if extra else {})
    saving = Checkpoints(scratch() / folder, every=2, keep=2)
    with Replica(model, optimizer, state=state, global_batches=2, checkpoints=saving) as replica:
        replica.register_state("notes", save=notes.copy, load=notes.update)
        loader = Loader(replica, rows(0, count=30), batch_size=6)
        for step in replica.steps(steps):
            if step == pause_at:
                pause()
            optimizer.zero_grad()
            for inputs in loader:
                losses(model, inputs).mean().backward()
            if not replica.commit():
                continue
            optimizer.step()
            scheduler.step()
            notes["history"] += step
            weights = [w for p in model.parameters() for w in whole(p).flatten().tolist()]
            report_commit(replica, state=[*weights, *notes["history"]], rank=notes["rank"])
            if replica.step == die_in:
                Path.rename = lambda *_: die()
            limit = 100 if replica.step == full_at else resource.RLIM_INFINITY
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    emit("end", outcome=replica.outcome, step=replica.step)


def listing(cluster, folder="saved"):
    return sorted(path.name for path in (cluster.scratch / folder).iterdir())


def steps_of(replica):
    return [event["step"] for event in replica.events()]


def last_line(replica):
    return replica.wait(1)[0].output.splitlines()[-1]


@pytest.fixture
def assert_as_if_unbroken(new_cluster):
    def check(replica):
        last = replica.events()[-1]
        (calm,) = new_cluster().run(train, steps=last["step"], folder="calm")
        np.testing.assert_allclose(last["state"], calm.events()[-1]["state"], rtol=1e-9)

    return check


@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 2), (2, 3), (2, 1)])
def test_a_job_that_died_resumes(new_cluster, assert_as_if_unbroken, before, after):
    cluster = new_cluster(min_replicas=2)
    replicas = cluster.start_all(train, 2, before, steps=9, pause_at=7)
    for replica in replicas:
        replica[0].wait_for("paused")
    for replica in replicas:
        replica.kill()
    assert listing(cluster) == ["step-00000004", "step-00000006"]
    assert sum(replica[0].output.count("saved ") for replica in replicas) == 3

    resumed, _ = new_cluster().run(train, 2, after, steps=9)
    assert steps_of(resumed) == [7, 8, 9]
    assert [rank.events("commit")[0]["rank"] for rank in resumed] == ["0", "1", "0"][:after]
    assert listing(cluster) == ["step-00000008", "step-00000009"]
    assert_as_if_unbroken(resumed)


def test_the_newest_of_the_replicas_checkpoints_wins(new_cluster, assert_as_if_unbroken):
    for folder, steps in (("old", 2), ("new", 5)):
        new_cluster().run(train, steps=steps, folder=folder)
    cluster = new_cluster(min_replicas=3)
    folders = ("old", "new", "none")
    replicas = [cluster.start(train, n, steps=8, folder=f) for n, f in enumerate(folders)]
    assert [steps_of(replica) for replica in wait(replicas)] == [[6, 7, 8]] * 3
    assert_as_if_unbroken(replicas[0])


def test_a_checkpoint_that_was_being_written_is_ignored_and_removed(new_cluster):
    cluster = new_cluster(max_replicas=1)
    cluster.start(train, steps=6, die_in=4).died()
    assert listing(cluster) == [".writing-4-1", "step-00000002"]
    (cluster.scratch / "saved/step-00000090").mkdir()  # What an interrupted copy would leave.
    assert steps_of(new_cluster().run(train, steps=6)[0]) == [3, 4, 5, 6]
    assert listing(cluster) == ["step-00000004", "step-00000006", "step-00000090"]


@pytest.mark.parametrize(
    ("ranks", "file"), [(1, "lightship.json"), (1, ".metadata"), (2, "__1_0.distcp")]
)
def test_a_damaged_checkpoint_gives_way_to_an_older_one(new_cluster, ranks, file):
    def cut(step):
        path = cluster.scratch / f"saved/step-{step:08}" / file
        os.truncate(path, path.stat().st_size // 2)

    cluster = new_cluster()
    cluster.run(train, 1, ranks, steps=4)
    cut(4)
    (resumed,) = new_cluster().run(train, 1, ranks, steps=4)
    assert steps_of(resumed) == [3, 4] and "cannot read" in resumed[0].output
    assert steps_of(new_cluster().run(train, 1, ranks, steps=4)[0]) == []

    cut(2), cut(4)
    assert "remove them to start afresh" in last_line(new_cluster().start(train, 0, ranks, steps=4))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_costs_a_checkpoint_and_not_the_job(cluster, ranks):
    (replica,) = cluster.run(train, 1, ranks, steps=5, full_at=4)
    assert "cannot save step 4" in replica[0].output
    assert listing(cluster) == ["step-00000002", "step-00000005"]


def test_a_last_checkpoint_that_cannot_be_written_is_an_error(cluster):
    assert "cannot save step 3" in last_line(cluster.start(train, steps=3, full_at=3))


def test_a_drain_saves(cluster):
    replica = cluster.start(train, steps=9, pause_at=2)
    replica[0].wait_for("paused")
    replica[0].signal(signal.SIGTERM)
    replica[0].resume()
    assert wait([replica])[0].events("end", outcome="drained", step=3)
    assert listing(cluster)[-1] == "step-00000003"


def test_a_checkpoint_of_another_trainer_or_a_later_release_is_refused(new_cluster):
    cluster = new_cluster()
    cluster.run(train, steps=2)
    assert "'weight' is torch.float32 (2, 3)" in last_line(cluster.start(train, steps=4, width=2))
    assert "only the trainer has the state 'extra'" in last_line(
        cluster.start(train, steps=4, extra=True)
    )
    (cluster.scratch / "saved/step-00000002/lightship.json").write_text(json.dumps({"version": 3}))
    assert "layout version 3" in last_line(cluster.start(train, steps=4))
    assert listing(cluster) == ["step-00000002"]


def test_todays_layout_has_a_sample(cluster):
    """Each sample was made by this run. From layout 2 on, its manifest names the releases used."""
    cluster.run(train, 1, 2, steps=4)
    made = cluster.scratch / "saved/step-00000004"
    manifest = json.loads((made / "lightship.json").read_text())
    sample = SAMPLES / f"checkpoint-v{manifest['version']}"
    assert sample.exists(), f"copy {made} to {sample}"
    assert sorted(os.listdir(sample)) == sorted(os.listdir(made))
    assert json.loads((sample / "lightship.json").read_text()).keys() == manifest.keys()


@pytest.mark.core
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("layout", [1, 2])
def test_every_layout_still_loads(new_cluster, assert_as_if_unbroken, layout, ranks):
    cluster = new_cluster()
    shutil.copytree(SAMPLES / f"checkpoint-v{layout}", cluster.scratch / "saved/step-00000004")
    (resumed,) = cluster.run(train, 1, ranks, steps=9)
    assert steps_of(resumed) == [5, 6, 7, 8, 9]
    assert_as_if_unbroken(resumed)


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_pytorch_alone_can_read_the_weights(cluster):
    (replica,) = cluster.run(train, 1, 2, steps=2)
    model = small_model()
    folder = cluster.scratch / "saved/step-00000002"
    dcp.load({"model": dict(model.named_parameters())}, checkpoint_id=folder)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    assert weights == replica.events()[-1]["state"][: len(weights)]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_pytorch_alone_can_read_the_weights_that_another_release_of_it_wrote(cluster):
    (replica,) = cluster.run(train, steps=4)
    model = small_model()
    dcp.load({"model": dict(model.named_parameters())}, checkpoint_id=SAMPLES / "checkpoint-v2")
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    np.testing.assert_allclose(weights, replica.events()[-1]["state"][: len(weights)], rtol=1e-9)


def train_diloco(steps, folder):
    model = small_model()
    inner, outer = sgd(model), sgd(model, 0.7, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.9)
    saving = Checkpoints(scratch() / folder, every=1)
    with DiLoCo(
        model, inner, outer, sync_every=2, state={"lr": scheduler}, checkpoints=saving
    ) as diloco:
        loader = Loader(diloco, rows(0, count=30), batch_size=6)
        for step in diloco.steps(steps):
            inner.zero_grad()
            for inputs in loader:
                losses(model, inputs).mean().backward()
            inner.step()
            scheduler.step()
            emit("inner", step=step, weights=model[0].weight.tolist())


def test_diloco_resumes(new_cluster):
    new_cluster().run(train_diloco, steps=4, folder="saved")
    (resumed,) = new_cluster().run(train_diloco, steps=8, folder="saved")
    (calm,) = new_cluster().run(train_diloco, steps=8, folder="calm")
    assert resumed.events("inner") == calm.events("inner")[4:]
