"""A DiLoCo run that is stopped and taken up again equals an unbroken one."""

import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

import harness
from cluster import Cluster, on_replicas, wait
from diloco_cases import Case
from lightship import JobError, StateError
from lightship.torch import Checkpoints, DiLoCo, Loader, LocalSGD
from trainer import emit, pause
from training import loss, losses, rows, scratch, sgd, shard, shards, small_model, whole

CASES = int(os.environ.get("TEST_DILOCO_CASES", "12"))
BATCH = 12  # The cases in one test.
STOPS = ["crash", "until", "drain", "break before", "break after", "final error"]


def run_until_stopped(case, how, at):
    """Stops in inner step `at`, or at the end of its window."""
    diloco = case.diloco
    for step in diloco.steps(at + 1 if how == "until" else case.steps):
        if step == at and how in ("crash", "break before", "final error"):
            break
        case.inner_step(step)
        if step == at and how == "break after":
            break
        if step == at and how == "drain":
            diloco.request_drain()


def check_case(seed):
    pick = random.Random(f"stops {seed}")
    whole_run = Case(seed, run_id=f"{seed}")
    with whole_run.diloco:
        run_until_stopped(whole_run, None, None)
    places = sorted(pick.sample(range(whole_run.steps), 2))
    stops = [(STOPS[seed % len(STOPS)], places[0]), (pick.choice(STOPS), places[1])]

    one_process = Case(seed, run_id=f"{seed}-loops")
    with one_process.diloco:
        for how, at in stops:
            if how in ("until", "break before", "break after"):
                run_until_stopped(one_process, how, at)
        run_until_stopped(one_process, None, None)
    if all(how != "break after" or whole_run.updates_in(at) for how, at in stops):
        assert one_process.trace == whole_run.trace, (seed, stops)
        assert one_process.digest() == whole_run.digest(), (seed, stops)

    folder = scratch() / f"saved-{seed}"
    for number, (how, at) in enumerate([*stops, (None, None)]):
        if how == "break after" and not whole_run.updates_in(at):
            how = "break before"
        if how in ("break before", "break after", "final error") and whole_run.votes_in(at):
            how = "drain"  # These would end the window without its last inner steps.
        saving = Checkpoints(folder, every=pick.choice([1, 2]) if how == "crash" else 100)
        part = Case(seed, run_id=f"{seed}-{number}", checkpoints=saving, max_retries=1)
        with part.diloco as diloco:
            run_until_stopped(part, how, at)
            if how in ("break before", "break after"):
                diloco.finish()
            if how == "final error" and diloco.outcome is None:
                with pytest.raises(JobError):
                    while diloco.start_step():
                        diloco.report_error("on purpose")
                        diloco.should_commit()
        assert part.trace.items() <= whole_run.trace.items(), (seed, stops, number)
    assert part.digest() == whole_run.digest(), (seed, stops)
    shutil.rmtree(folder)


def check_cases(seeds):
    for seed in seeds:
        check_case(seed)
        emit("checked")


@pytest.mark.core
@pytest.mark.parametrize("first", range(0, CASES, BATCH))
def test_random_programs_that_are_stopped_twice_equal_unbroken_ones(new_cluster, first):
    """Several processes share the cases, since a job's start is mostly a wait."""
    seeds = list(range(first, CASES))[:BATCH]
    parts = [new_cluster(max_replicas=1).start(check_cases, seeds=seeds[n::4]) for n in range(4)]
    assert sum(len(part.events("checked")) for part in wait(parts)) == len(seeds)


def test_a_rescue_keeps_gradients_that_are_summed_over_inner_steps(cluster):
    cluster.run(check_cases, seeds=[32])


def train(
    steps=18, folder=None, pause_at=None, sync_every=6, fragments=2, inner="AdamW", rows_each=2
):
    model = shard(small_model(dropout=0.2))
    inner, outer = getattr(torch.optim, inner)(model.parameters(), 0.01), sgd(model, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(inner, 0.9)
    with DiLoCo(
        model,
        inner,
        outer,
        sync_every=sync_every,
        fragments=fragments,
        state={"scheduler": scheduler},
        seed=1,
        checkpoints=folder and Checkpoints(scratch() / folder, every=100),
    ) as diloco:
        data = rows(0, count=200)
        loader = Loader(diloco, torch.utils.data.TensorDataset(data, torch.arange(200)), rows_each)
        for step in diloco.steps(steps):
            assert scheduler.last_epoch == step
            weights = [x for p in model.parameters() for x in whole(p).flatten().tolist()]
            inner.zero_grad()
            for inputs, numbers in loader:
                emit("inner", step=step, weights=weights, samples=numbers.tolist())
                losses(model, inputs).mean().backward()
            inner.step()
            scheduler.step()
            if step == pause_at and diloco.rank == 0:
                pause()
    emit("end", outcome=diloco.outcome, weights=shards(model))


def drain(replica):
    replica[0].signal(signal.SIGTERM)
    replica[0].resume()
    assert wait([replica])[0].events("end", outcome="drained")


def drained(cluster, ranks=1, **keywords):
    replica = cluster.start(train, 0, ranks, **keywords)
    replica[0].wait_for("paused")
    drain(replica)
    return replica


def assert_unbroken(new_cluster, *parts):
    """The parts did each inner step once between them, and as one run does."""
    (unbroken,) = new_cluster().run(train, 1, len(parts[0]))
    assert "WARNING" not in parts[-1][0].output
    for rank, expected in enumerate(unbroken):
        done = [event for part in parts for event in part[rank].events("inner")]
        assert done == expected.events("inner")
        assert parts[-1][rank].events("end") == expected.events("end")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_drain_in_the_middle_of_a_window_loses_nothing(new_cluster, ranks):
    first = drained(new_cluster(max_replicas=1), ranks, folder="saved", pause_at=7)
    assert_unbroken(new_cluster, first, *new_cluster().run(train, 1, ranks, folder="saved"))


def test_each_drain_in_one_window_keeps_its_inner_steps(new_cluster):
    parts = [drained(new_cluster(max_replicas=1), folder="saved", pause_at=at) for at in (0, 1)]
    assert_unbroken(new_cluster, *parts, *new_cluster().run(train, folder="saved"))


def test_a_drain_with_no_lighthouse_loses_nothing(new_cluster, fork_server, new_job, tmp_path):
    lighthouse = harness.Lighthouse()
    try:
        options = {"max_replicas": 1, "heartbeat_timeout": 5}
        cluster = Cluster(fork_server, new_job(lighthouse.address), tmp_path, options)
        first = cluster.start(train, folder="saved", pause_at=7)
        first[0].wait_for("paused")
    finally:
        lighthouse.close()
    drain(first)
    assert_unbroken(new_cluster, first, *new_cluster().run(train, folder="saved"))


@pytest.mark.parametrize(("ranks", "pause_at"), [(1, 7), (1, 8), (2, 7)])
def test_a_successor_goes_on_where_the_last_replica_stopped(new_cluster, ranks, pause_at):
    cluster = new_cluster()
    first = cluster.start(train, 0, ranks, pause_at=pause_at)
    first[0].wait_for("paused")
    successor = cluster.start(train, 1, ranks)
    for rank in successor:
        rank.wait_for_text("waiting for the next commit")
    drain(first)
    assert_unbroken(new_cluster, first, *wait([successor]))


def count(set_up_slowly=False):
    model = small_model()
    with LocalSGD(model, sgd(model), sync_every=10**9) as local:
        if set_up_slowly:
            pause()
        for step in local.steps():
            emit("inner", step=step)
            if set_up_slowly:
                break
            if step == 0:
                pause()
            time.sleep(0.002)
    emit("end", outcome=local.outcome)


def test_the_last_replica_trains_on_until_its_successor_has_set_up(new_cluster):
    cluster = new_cluster(max_retries=10)
    first = cluster.start(count)
    first[0].wait_for("paused")
    successor = cluster.start(count, 1, set_up_slowly=True)
    successor[0].wait_for("paused")
    first[0].signal(signal.SIGTERM)
    first[0].resume()
    first[0].wait_for("inner", step=20)
    successor[0].resume()
    wait([first, successor])
    assert first.events("end", outcome="drained")
    assert successor.events("inner")[0]["step"] == len(first.events("inner"))


def test_a_sharded_checkpoint_gives_a_plain_model_its_local_weights(new_cluster):
    (unbroken,) = new_cluster().run(train, 1, 2)
    drained(new_cluster(max_replicas=1), 2, folder="saved", pause_at=7)
    (resumed,) = new_cluster().run(train, folder="saved")
    assert resumed.events("inner")[0]["weights"] == unbroken.events("inner", step=8)[0]["weights"]


def test_several_replicas_all_go_on_from_a_checkpoint_of_a_whole_window(new_cluster):
    new_cluster().run(train, steps=9, folder="saved")
    expected = new_cluster().run(train)[0].events("inner", step=9)[0]["weights"]
    for replica in new_cluster(audit_every=1).run(train, 2, folder="saved"):
        assert replica.events("inner")[0]["weights"] == expected


def test_of_several_replicas_one_finishes_a_saved_window_and_no_sample_is_lost(new_cluster):
    first = drained(new_cluster(max_replicas=1), folder="saved", pause_at=7)
    resumed = new_cluster(audit_every=1).run(train, 2, folder="saved")
    assert sorted(replica.events("inner")[0]["step"] for replica in resumed) == [6, 8]
    samples = [n for r in (first, *resumed) for e in r.events("inner") for n in e["samples"]]
    assert len(samples) == len(set(samples)) == 2 * (6 + 2 * 12)
    assert resumed[0].events("end") == resumed[1].events("end")


def test_a_resume_with_other_settings_is_right_or_refused(new_cluster):
    expected = new_cluster().run(train)[0].events("inner", step=9)
    new_cluster().run(train, steps=9, folder="saved")
    refused = new_cluster().start(train, folder="saved", sync_every=8).wait(1)
    assert "keep sync_every / fragments at 3" in refused[0].output.splitlines()[-1]
    (changed,) = new_cluster().run(train, folder="saved", sync_every=9, fragments=3)
    assert changed.events("inner")[:1] == expected
    (changed,) = new_cluster().run(train, steps=21, folder="saved", inner="Adam")
    assert "no Adam state was saved" in changed[0].output


def test_a_new_batch_size_in_the_middle_of_a_window_is_warned_of(new_cluster):
    drained(new_cluster(max_replicas=1), folder="saved", pause_at=7)
    (resumed,) = new_cluster().run(train, folder="saved", rows_each=4)
    assert resumed[0].output.count("samples are skipped or repeated") == 1


@on_replicas(1, ranks=2)
def test_a_sharded_model_can_be_evaluated_between_two_loops():
    def run(*limits):
        model = shard(small_model())
        inner, outer = sgd(model, momentum=0.5), sgd(model, 0.7)
        with DiLoCo(model, inner, outer, sync_every=4, fragments=2, run_id=len(limits)) as diloco:
            for limit in limits:
                for step in diloco.steps(limit):
                    inner.zero_grad()
                    loss(model, step, diloco.rank).backward()
                    inner.step()
                with torch.no_grad():
                    result = loss(model, -1).item()
        return result

    assert run(2, 6, 10) == run(10)


def fail_in_a_window(stepping_ranks=None):
    """Only `stepping_ranks` take the update of inner step 4, and then the job fails."""
    model = shard(small_model())
    inner, saving = sgd(model, momentum=0.5), Checkpoints(scratch() / "saved", every=100)
    with LocalSGD(model, inner, sync_every=3, checkpoints=saving, max_retries=1) as local:
        for step in local.steps(6):
            emit("inner", step=step, weights=shards(model))
            inner.zero_grad()
            loss(model, step).backward()
            fails = step == 4 and stepping_ranks is not None
            if not fails or local.rank in stepping_ranks:
                inner.step()
            if fails:
                break
        while local.start_step(2):
            local.report_error("on purpose")
            local.should_commit()


@pytest.mark.parametrize(("stepping_ranks", "resumes_at"), [([], 4), ([1], 3)])
def test_a_rescue_keeps_the_window_unless_an_update_was_half_done(
    new_cluster, stepping_ranks, resumes_at
):
    failed = new_cluster().start(fail_in_a_window, 0, 2, stepping_ranks=stepping_ranks).wait(1)
    (resumed,) = new_cluster().run(fail_in_a_window, 1, 2)
    for before, after in zip(failed, resumed, strict=True):
        assert after.events("inner")[0] == before.events("inner")[resumes_at]


def train_with_odd_state(steps, folder=None, pause_at=None):
    model = small_model()
    optimizer = sgd(model)
    optimizer.state[model[0].weight]["source"] = random.Random(0)
    saving = folder and Checkpoints(scratch() / folder, every=1)
    with LocalSGD(model, optimizer, sync_every=2, checkpoints=saving) as local:
        for step in local.steps(steps):
            emit("inner", step=step)
            if step == pause_at:
                pause()
    emit("end", outcome=local.outcome)


def test_inner_state_that_cannot_be_encoded_is_named_and_stops_nothing(new_cluster):
    for replica in new_cluster().run(train_with_odd_state, 2, steps=4):
        assert "WARNING" not in replica[0].output
    (first,) = new_cluster().run(train_with_odd_state, steps=4, folder="saved")
    assert first[0].output.count("cannot encode inner_optimizer['state'][0]['source']") == 1
    (second,) = new_cluster().run(train_with_odd_state, steps=6, folder="saved")
    assert "'inner_optimizer' starts afresh" in second[0].output
    assert second.events("inner")[0]["step"] == 4


@on_replicas(1)
def test_a_missing_parameter_group_is_named():
    def run(run_id, steps, model):
        optimizer = sgd(model[0])
        saving = Checkpoints(scratch() / "saved", every=100)
        with LocalSGD(model, optimizer, sync_every=1, checkpoints=saving, run_id=run_id) as local:
            for step in local.steps(steps):
                optimizer.add_param_group({"params": [torch.zeros(1)]})
                loss(model, step).backward()

    run(1, 1, small_model())
    with pytest.raises(StateError, match=r"has 1 parameter group\(s\) here, but 2"):
        run(2, 2, small_model())


def test_a_stored_sample_from_the_middle_of_a_window_keeps_loading(cluster):
    """The sample is what `train` left when it was drained in inner step 7."""
    shutil.copytree(Path(__file__).parent / "data/diloco-v2", cluster.scratch / "saved")
    (resumed,) = cluster.run(train, folder="saved")
    first = resumed.events("inner")[0]
    assert (first["step"], first["weights"][-1]) == (8, 0.04920285559982292)
    assert "WARNING" not in resumed[0].output
