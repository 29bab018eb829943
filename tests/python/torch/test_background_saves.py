"""Checkpoints(background=True). A save that is held waits before its index until it is let go."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import harness
import storage
from cluster import wait
from lightship.torch import Checkpoints, Replica, _checkpoint_state, _checkpoint_tensors
from trainer import emit, pause
from training import loss, me, report_commit, scratch, sgd, shard, shards, small_model


@pytest.fixture(params=["disk", *storage.S3])
def place(request, tmp_path):
    return storage.Place(storage.new_url(request.param, tmp_path))


def hold_saves(fail):
    """Holds the first save before it has read any tensor."""
    write = _checkpoint_tensors.write

    def held(*arguments):
        _checkpoint_tensors.write = write
        emit("held")
        harness.wait_until((scratch() / "go").exists)
        # This raises if the interpreter has begun to shut down, as it would inside s3fs.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int)
        if fail and os.environ["RANK"] == str(int(os.environ["WORLD_SIZE"]) - 1):
            raise OSError("the storage is gone")
        return write(*arguments)

    _checkpoint_tensors.write = held


def let_go(cluster):
    (cluster.scratch / "go").touch()


def saves_ended():
    for thread in threading.enumerate():
        if thread.name == "lightship-checkpoint":
            thread.join()


def train(url, steps, hold_at=None, fail=False, pause_at=None, leave_at=None, close=True, **more):
    """Before `hold_at` each save ends within its step."""
    model = shard(small_model())
    optimizer = sgd(model, momentum=0.9)
    saving = Checkpoints(url, every=2, background=True, timeout=more.get("timeout", 600))
    replica = Replica(model, optimizer, checkpoints=saving)
    for step in replica.steps(steps):
        emit("begun", step=step, weights=shards(model))
        if hold_at is None or step < hold_at:
            saves_ended()
        if step + 1 == hold_at and me() == 0:
            hold_saves(fail)
        if step == pause_at and me() == 0:
            pause()
        if step == leave_at:
            break
        optimizer.zero_grad()
        for index in replica.batches():
            loss(model, index).backward()
        if step == more.get("veto_at"):
            emit("vetoed")
            replica.report_error("the data is gone")
        if replica.commit():
            optimizer.step()
            report_commit(replica, weights=shards(model))
    emit("left")
    if close:
        replica.close()


def steps_in(place):
    return [int(name.removeprefix("step-").partition(".")[0]) for name in place.names()]


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_goes_on_during_a_save_and_does_not_change_it(new_cluster, place, ranks):
    cluster = new_cluster()
    replica = cluster.start(train, 0, ranks, url=place.url, steps=9, hold_at=2, leave_at=5)
    for rank in replica:
        rank.wait_for("left")
    assert "saves no checkpoint of step 4" in replica[0].output
    assert not replica[0]._ending() and ": saved " not in replica[0].output
    let_go(cluster)
    wait([replica])
    assert steps_in(place) == [2]
    (resumed,) = new_cluster().run(train, 1, ranks, url=place.url, steps=3)
    for before, after in zip(replica, resumed, strict=True):
        assert after.events("begun") == before.events("begun", step=2)
        assert after.events("commit") == before.events("commit", step=3)


@pytest.mark.parametrize(
    ("ending", "saved"), [("finish", [2]), ("drain", [2, 3]), ("error", [2, 3])], ids=str
)
def test_the_last_save_waits_for_the_one_under_way(new_cluster, place, ending, saved):
    cluster = new_cluster(max_retries=1)
    how = {"finish": {"steps": 2}, "drain": {"pause_at": 2}, "error": {"veto_at": 3}}[ending]
    (rank,) = cluster.start(train, url=place.url, hold_at=2, **{"steps": 9, **how})
    rank.wait_for("held")
    if ending == "drain":
        rank.wait_for("paused")
        rank.signal(signal.SIGTERM)
        rank.resume()
    rank.wait_for("commit", step=saved[-1])
    let_go(cluster)
    rank.wait(1 if ending == "error" else 0)
    lines = [line for line in rank.output.splitlines() if ": saved " in line]
    assert [int(line[-8:]) for line in lines] == saved == steps_in(place)


def test_a_save_that_hangs_is_given_up_after_the_timeout(cluster, place):
    (rank,) = cluster.start(train, url=place.url, steps=3, hold_at=2, timeout=0.2).wait(1)
    assert "the save of step 2" in rank.output and "is lost if the process exits" in rank.output
    assert "cannot save step 3" in rank.output.splitlines()[-1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_failure_is_logged_and_the_last_save_makes_up_for_it(cluster, place, ranks):
    let_go(cluster)
    (replica,) = cluster.run(train, 1, ranks, url=place.url, steps=4, hold_at=4, fail=True)
    assert "cannot save step 4" in replica[0].output
    assert "the storage is gone; training goes on" in replica[0].output
    assert steps_in(place) == [2, 4]


def leave_without_closing(url, folder):
    os.environ.update(TEST_SCRATCH=folder, RANK="0", WORLD_SIZE="1")
    threading._register_atexit(lambda: emit("exiting") or (scratch() / "go").touch())
    train(url, steps=9, hold_at=2, leave_at=2, close=False)


def test_a_process_that_exits_without_close_finishes_the_save(new_job, place, tmp_path):
    """This trainer is no fork, since those end without shutting the interpreter down."""
    support = os.path.dirname(storage.__file__)
    path = f"{harness.environment()['PYTHONPATH']}:{support}"
    arguments = leave_without_closing, place.url, str(tmp_path)
    process = new_job().spawn(*arguments, env={"PYTHONPATH": path}, replica="r0").wait()
    assert process.output.index("exiting") < process.output.index(": saved ")
    assert steps_in(place) == [2]


def die_while_saving(url, megabytes):
    """The primary stops for good half-way through the bytes of step 4's checkpoint."""
    model = small_model()
    optimizer = sgd(model)
    ballast = torch.ones(megabytes << 20, dtype=torch.uint8)
    write = _checkpoint_tensors._HashingWriter.write

    def half(self, data):
        if len(data) < len(ballast):
            return write(self, data)
        write(self, memoryview(data)[: len(data) // 2])
        emit("held")
        return threading.Event().wait()

    saving = Checkpoints(url, every=2, background=True)
    with Replica(model, optimizer, state={"ballast": ballast}, checkpoints=saving) as replica:
        for step in replica.steps(8):
            emit("begun", step=step)
            if step == 3 and replica.is_primary and replica.num_participants == 2:
                saves_ended()
                _checkpoint_tensors._HashingWriter.write = half
            if step == 5 and replica.num_participants == 2:
                pause(primary=replica.is_primary)
            optimizer.zero_grad()
            for index in replica.batches():
                loss(model, index).backward()
            if replica.commit():
                optimizer.step()


def test_the_writers_death_costs_only_that_checkpoint(new_cluster, place):
    on_s3 = place.url.startswith("s3")
    # On S3, half of this is enough for an upload in parts.
    given = {"url": place.url, "megabytes": 128 if on_s3 else 1}

    def uploads():
        return place.fs.list_multipart_uploads("bucket") if on_s3 else []

    cluster = new_cluster(min_replicas=2)
    writer, other = cluster.start_all(die_while_saving, 2, **given)
    assert writer[0].wait_for("paused")["primary"]
    writer[0].wait_for("held")
    other[0].wait_for("paused")
    writer.kill()
    assert any(name.startswith(".writing-4-") for name in place.names())
    assert bool(uploads()) == on_s3

    (again,) = cluster.start(die_while_saving, 0, **given)
    assert again.wait_for_text(": loaded ").strip().endswith("step-00000002")
    for rank in (other[0], again):
        for _ in range(4):
            rank.resume()
    wait([other, [again]])
    assert "cannot read" not in again.output
    assert min(event["step"] for event in again.events("begun")) == 5
    assert steps_in(place)[-2:] == [6, 8] and not uploads()


def test_the_staging_memory_is_used_again_and_follows_the_state():
    def stage(**tensors):
        chunks = [_checkpoint_tensors.Chunk(k, (), (), v) for k, v in tensors.items()]
        copied = staging.copy(_checkpoint_state.Snapshot("r", 1, {}, chunks, [])).chunks
        torch.testing.assert_close([chunk.elements for chunk in copied], list(tensors.values()))
        return [chunk.elements for chunk in copied]

    staging, live = _checkpoint_state.Staging(), torch.ones(4)
    first = stage(same=live, grows=torch.ones(2), goes=torch.ones(1))
    second = stage(same=live * 2, grows=torch.ones(3))
    assert live.data_ptr() != first[0].data_ptr() == second[0].data_ptr()
    assert len(staging._tensors) == 2
