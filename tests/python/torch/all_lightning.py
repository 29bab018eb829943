"""LightshipStrategy against stock Lightning in one process. scripts/acceptance runs this."""

import json
import signal

import pytest
import torch

import harness
from adapters import REPLICAS, assert_same_weights, tensorboard_scalars, through_kills
from lightning_runs import (
    assert_as_stock,
    assert_same_outputs,
    assert_same_view,
    files,
    job,
    near,
    script,
    stock,
    table,
)

EXAMPLE = harness.ROOT / "examples/pytorch/lightning_classifier.py"


@pytest.fixture
def fork_server(framework_server):
    return framework_server


def test_the_example_goes_through_ten_kills_as_its_stock_version_does_in_one_process(cluster):
    lines = EXAMPLE.read_text().splitlines(keepends=True)
    ours = ("from lightship.lightning import LightshipStrategy", "strategy=LightshipStrategy(),")
    unchanged = [line for line in lines if line.strip() not in ours]
    assert len(lines) - len(unchanged) == 2
    assert "import lightship" not in "".join(unchanged)
    original = cluster.scratch / "original.py"
    original.write_text("".join(unchanged))
    epochs = 30
    arguments = f"--epochs {epochs} --samples 600 --precision 64-true".split()
    run = {"name": "run_unchanged", "arguments": arguments}

    lives, ended = through_kills(cluster, script, 10, path=str(EXAMPLE), **run)

    batches = {tuple(e["place"]): e["samples"] for life in lives for e in life.events("batch")}
    orders = [[] for _ in range(epochs)]
    for (epoch, _), samples in sorted(batches.items()):
        orders[epoch] += samples
    assert orders[0] != orders[1]
    (cluster.scratch / "orders.json").write_text(json.dumps(orders))
    reference = stock(cluster, path=str(original), **run)
    assert_same_view(lives, ended, reference)
    assert_same_outputs(cluster.scratch)
    assert reference.events("end")[0]["metrics"]["val_accuracy"] > 0.9


SETTINGS = {
    "plateau and early stopping": {
        "module": {"schedule": "plateau"},
        "using": ["top", "early", "tqdm"],
        "max_epochs": 50,
        "min_epochs": 12,
    },
    "epoch scheduler, limits and workers": {
        "module": {"schedule": "epoch"},
        "using": ["steps", "rich"],
        "limit_train_batches": 20,
        "max_steps": 62,
        "workers": 1,
    },
    "validation inside epochs": {"using": ["top"], "val_check_interval": 12, "max_epochs": 12},
    "hooks of its own and averaged weights": {
        "module": {"schedule": "by hand"},
        "using": ["outputs", "average", "finetunes"],
        "gradient_clip_val": 0.05,
        "gradient_clip_algorithm": "value",
        "check_val_every_n_epoch": 2,
        "max_epochs": 12,
    },
    "a data module with a state": {"using": ["promotes"], "max_epochs": 12},
    "a stop that one replica asks for": {"module": {"stop_at": [61, 5]}, "max_epochs": 50},
    "a stream, validated across epochs": {
        "streamed": True,
        "val_check_interval": 18,
        "check_val_every_n_epoch": None,
        "max_epochs": 15,
    },
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_through_kills(cluster, name):
    reference, _ = assert_as_stock(cluster, kills=3, **SETTINGS[name])
    assert reference.events("end")[0]["counters"][1] < 50
    assert len({each["rate"] for each in reference.events("batch")}) > 2


def test_bf16_mixed(cluster):
    settings = {"module": {"dtype": "float32"}, "max_epochs": 1}
    stock(cluster, **settings)
    (cluster.scratch / "weights-stock.pt").rename(cluster.scratch / "weights-float32.pt")
    stock(cluster, precision="bf16-mixed", **settings)
    job(cluster, precision="bf16-mixed", **settings)
    assert_same_weights(cluster.scratch, range(REPLICAS), "stock", 1e-6)
    assert assert_same_weights(cluster.scratch, range(REPLICAS), "float32", 0.1) > 1e-4


def test_global_batches_takes_the_place_of_the_accumulation_and_may_leave_replicas_idle(cluster):
    settings = {"max_epochs": 2, "using": ["outputs"]}
    reference = stock(cluster, accumulate_grad_batches=2, **settings)
    ended = job(cluster, options={"global_batches": 2}, **settings)
    assert all(life.events("end") == near(reference.events("end"), 1e-6) for life in ended)
    assert_same_outputs(cluster.scratch)


def test_a_replica_with_a_stale_limit_does_not_finish_the_job(cluster):
    cluster.options.update(min_replicas=2)
    reference = stock(cluster, max_epochs=3)
    first, stale = cluster.start(script, 0, max_epochs=3), cluster.start(script, 1, max_epochs=1)
    assert "before the others" in stale.wait(1)[0].output
    for replica in (cluster.start(script, 1, max_epochs=3), first):
        assert replica.wait().events("end") == near(reference.events("end"), 1e-6)
    assert_same_weights(cluster.scratch, range(2), "stock")


def test_validation_that_falls_due_inside_a_step_follows_it(cluster):
    (life,) = job(cluster, replicas=1, max_epochs=1, val_check_interval=10)
    assert [each["step"] for each in life.events("validated")] == [2, 4]
    assert "validation waits for the end of the step" in life.output


def test_values_beyond_a_votes_room_are_still_logged_with_a_warning(cluster):
    _, ended = assert_as_stock(cluster, kills=0, module={"values": 40}, max_epochs=1)
    assert all("self.log('value39') covers the batches of one" in life.output for life in ended)


def test_replicas_decide_alike_by_their_clocks_and_by_metrics_that_differ(cluster):
    timed = {"max_time": {"seconds": 2}, "val_check_interval": {"milliseconds": 100}}
    ended = job(cluster, using=["noisy", "clock"], max_epochs=-1, **timed)
    assert len(ended[0].events("validated")) > 1
    for event in ("validated", "end"):
        assert all(life.events(event) == ended[0].events(event) for life in ended)
    (best,) = ended[0].events("end")[0]["best"]
    assert [path.name for path in cluster.scratch.rglob("*.ckpt")] == [best]


def test_what_each_replica_collects_for_itself_is_logged_alike(cluster):
    """With two batches in a step, one replica has none."""
    settings = {"module": {"collects": True}, "using": ["collects", "rates"], "max_epochs": 4}
    _, ended = through_kills(cluster, script, 2, accumulate_grad_batches=2, **settings)
    ends = [life.events("end")[0] for life in ended]
    for name in ("median", "metric_step", "metric_epoch"):
        assert len({end["metrics"][name] for end in ends}) == 1
    rates = {row["step"] for row in table(cluster.scratch / "job") if "lr-SGD" in row}
    assert rates == set(range(ends[0]["counters"][0]))


def test_a_successor_logs_and_saves_what_the_primary_died_before(cluster):
    settings = {"max_epochs": 2, "using": ["steps", "top", "dies"]}
    stock(cluster, **settings)
    cluster.options.update(min_replicas=2)
    replicas = [ranks[0] for ranks in cluster.start_all(script, REPLICAS, **settings)]
    endings = [harness.wait_until(each._ending).si_status for each in replicas]
    assert sorted(endings) == [0, 0, signal.SIGKILL]
    ours, theirs = cluster.scratch / "job", cluster.scratch / "stock"
    assert table(ours) == near(table(theirs), 1e-6)
    assert files(ours) == files(theirs)
    saved = [torch.load(next(each.rglob("*step=10.ckpt"))) for each in (ours, theirs)]
    torch.testing.assert_close(saved[0]["state_dict"], saved[1]["state_dict"])
    assert saved[0]["lightship"]["progress"]["step"] == 10


def drain_at_the_pause(lives):
    for life in lives:
        life.wait_for("paused")
        life.signal(signal.SIGTERM)
    for life in lives:
        life.resume()
    assert not any(life.wait(75).events("end") for life in lives)


@pytest.mark.parametrize("moment", ["step", "save"])
def test_a_replica_that_is_cut_off_leaves_the_jobs_later_files_alone(cluster, moment):
    cluster.options.update(min_replicas=2)
    using = ["last", "waits", f"freezes in a {moment}"]
    replicas = [each[0] for each in cluster.start_all(script, REPLICAS, using=using, max_epochs=3)]
    (frozen,) = harness.wait_until(lambda: [each for each in replicas if each.events("frozen")])
    replicas.remove(frozen)
    drain_at_the_pause(replicas)
    (settings,) = cluster.scratch.rglob("hparams.yaml")
    settings.unlink()

    frozen.signal(signal.SIGTERM)
    frozen.signal(signal.SIGCONT)
    harness.wait_until(frozen._ending)

    (last,) = cluster.scratch.rglob("last*.ckpt")
    assert torch.load(last)["global_step"] in (12, 13)
    if moment == "step":  # In a save it is still the primary for all that it knows, and logs.
        assert not settings.exists()


def test_a_replica_that_names_a_checkpoint_late_and_alone_names_it_alike(cluster):
    ended = job(cluster, using=["top", "lags"], max_epochs=1)
    assert {name for life in ended for name in life.events("end")[0]["best"]} == {
        "epoch=0-step=5.ckpt"
    }


def test_a_successor_that_cannot_save_keeps_the_older_checkpoint(cluster):
    cluster.options.update(min_replicas=2)
    replicas = cluster.start_all(script, REPLICAS, using=["fills disk"], max_epochs=2)
    assert sorted(harness.wait_until(each._ending).si_status for (each,) in replicas) == [0, 0, 1]
    assert [path.name for path in cluster.scratch.rglob("*.ckpt")] == ["epoch=0-step=5.ckpt"]


def test_tensorboard_goes_on_in_one_directory(cluster):
    def losses(folder):
        assert [each.name for each in (folder / "board").iterdir()] == ["version_0"]
        found = tensorboard_scalars(folder, "loss_step")
        return {step: loss for each in found for step, loss in each.items()}

    stock(cluster, tensorboard=True, max_epochs=10)
    through_kills(cluster, script, 2, tensorboard=True, max_epochs=10)
    ours, theirs = losses(cluster.scratch / "job"), losses(cluster.scratch / "stock")
    assert ours == near({step: theirs[step] for step in ours}, 1e-6)
    # The writer has a queue, whose last entries may be lost with the primary.
    assert len([*(cluster.scratch / "job").rglob("events.*")]) >= 3
    last_kill = int((cluster.scratch / "kill-1").read_text())
    assert ours.keys() >= {step for step in theirs if step >= last_kill}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("using", [["last"], []], ids=["with save_last", "without"])
def test_a_drain_saves_and_a_new_job_goes_on_exactly(new_cluster, using, streamed):
    settings = {"max_epochs": 4, "streamed": streamed, "module": {"schedule": "by hand"}}
    cluster = new_cluster(min_replicas=2, max_replicas=2)
    stock(cluster, **settings)
    started = cluster.start_all(script, 2, using=[*using, "waits"], **settings)
    drain_at_the_pause([life for (life,) in started])
    (path,) = cluster.scratch.rglob("last*.ckpt")
    step = torch.load(path)["global_step"]
    assert step in (12, 13)

    ended = job(new_cluster(), using=using, resume="last" if using else str(path), **settings)

    assert min(each["step"] for life in ended for each in life.events("batch")) == step
    assert_same_weights(cluster.scratch, range(REPLICAS), "stock")


@pytest.mark.parametrize("name", ["epoch=1-step=10", "epoch=1-step=6", "epoch=2-step=15"])
def test_a_job_goes_on_from_a_stock_checkpoint(cluster, name):
    """They are from an epoch's end, from its middle, and from its last batch."""
    using = ["top" if name.endswith("=10") else "steps"]
    stock(cluster, using=using, max_epochs=2 if using == ["top"] else 3)
    (path,) = cluster.scratch.rglob(f"{name}.ckpt")
    reference = stock(cluster, max_epochs=4)

    ended = job(cluster, resume=str(path), max_epochs=4)

    step = int(name.rpartition("=")[2])
    seen = sorted((e for life in ended for e in life.events("batch")), key=lambda e: e["place"])
    assert seen == near([each for each in reference.events("batch") if each["step"] >= step], 1e-9)
    assert_same_weights(cluster.scratch, range(REPLICAS), "stock")


def test_stock_lightning_goes_on_from_a_jobs_checkpoint(cluster):
    job(cluster, using=["top"], max_epochs=3)
    (path,) = cluster.scratch.rglob("*step=10.ckpt")
    reference = stock(cluster, resume=str(path), max_epochs=3)
    assert reference.events("batch")[0]["step"] == 10
    assert_same_weights(cluster.scratch, range(REPLICAS), "stock")


def test_a_job_that_resumes_from_its_end_trains_no_more(new_cluster):
    first = job(new_cluster(), using=["last"], max_steps=7)
    second = job(new_cluster(), using=["last"], max_steps=7, resume="last")
    assert not any(life.events("batch") for life in second)
    assert second[0].events("end")[0]["counters"] == first[0].events("end")[0]["counters"]


def test_every_replica_can_save_validate_test_and_predict_after_fit(cluster):
    reference, ended = assert_as_stock(cluster, kills=0, max_epochs=2, using=["top"], then=True)
    assert all(life.events("used") == near(reference.events("used"), 1e-6) for life in ended)
    assert len(reference.events("used")[0]["results"]) == 3


def test_evaluation_without_fit_is_stock_lightnings(cluster):
    (expected,) = stock(cluster, name="evaluate_without_fit").events("used")
    assert job(cluster, 1, name="evaluate_without_fit")[0].events("used") == [expected]


def refusals(name, **keywords):
    import lightning_refusals

    getattr(lightning_refusals, name)(**keywords)


@pytest.mark.parametrize(
    "case",
    [
        None,
        "closure twice",
        "-1 from on_train_batch_start",
        "change of accumulate_grad_batches",
        "second fit",
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(cluster, case):
    cluster.run(refusals, name="assert_refused", case=case)


def test_the_import_fails_with_the_remedy_if_a_hook_has_gone(cluster):
    cluster.run(refusals, name="assert_import_needs_its_hooks")
