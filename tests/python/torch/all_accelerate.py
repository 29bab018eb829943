"""lightship.accelerate against the stock Accelerator. scripts/acceptance frameworks runs it."""

import re

import pytest

from adapters import (
    assert_same_logs,
    assert_same_weights,
    assert_tensorboard_went_on,
    run_example,
    through_kills,
)
from cluster import on_replicas
from training import warnings_of

# Transformers computes the loss in float32, whatever the model has.
ROUNDING = 1e-6


@pytest.fixture
def fork_server(framework_server):
    return framework_server


def train(**keywords):
    import accelerate_runs

    accelerate_runs.train(**keywords)


def compare(cluster, kills, tolerance=ROUNDING, **settings):
    stock = cluster.start(train, stock=True, **settings | {"save": False, "jump": False})
    lives, ended = through_kills(cluster, train, kills, **settings)
    stock.wait()
    print("RESULT: apart by", assert_same_weights(cluster.scratch, range(3), "stock", tolerance))
    assert_same_logs(lives, ended, stock[0], (kills + 1) // 2, tolerance=200 * tolerance)
    assert not [line for life in lives for line in warnings_of([life]) if "heal" not in line]
    return ended


def test_ten_kills(cluster):
    ended = compare(cluster, 10, epochs=30, save=True)
    assert ended[0].events("end")[0]["wrapper"] == "GPT2LMHeadModel"
    saved = sorted(path.name for path in (cluster.scratch / "project/checkpoints").iterdir())
    assert saved == ["checkpoint_27", "checkpoint_28", "checkpoint_29"]


def test_tensorboard_goes_on_under_each_new_primary(cluster):
    through_kills(cluster, train, 2, log_with="tensorboard")
    assert_tensorboard_went_on(cluster, "project/test", "rate", 30)


@pytest.mark.parametrize(
    "settings",
    [
        {"plateau": True, "epochs": 8},
        {"jump": True, "plateau": True, "epochs": 8},
        {"workers": 1, "samples": 51},
        {"last_step": 33, "epochs": 9},
        {"streamed": True, "samples": 60},
        {"mixed_precision": "bf16", "tolerance": 2e-2},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings(cluster, settings):
    compare(cluster, 2, **settings)


def test_a_loop_that_was_written_without_accumulation(cluster):
    """It zeroes at the top and clips after each batch, which must not touch a step's sum."""
    stock = cluster.start(train, stock=True)
    cluster.options.update(global_batches=6)
    through_kills(cluster, train, 2, bare=True)
    stock.wait()
    assert_same_weights(cluster.scratch, range(3), "stock", ROUNDING)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_two_ranks_in_a_replica(cluster, sharded):
    settings = {"samples": 48, "epochs": 8, "plateau": True}
    stock = cluster.start(train, ranks=2, stock=True, batch_size=1, **settings)
    save = sharded or "on the main process"
    through_kills(cluster, train, 2, ranks=2, batch_size=1, save=save, sharded=sharded, **settings)
    stock.wait()
    assert_same_weights(cluster.scratch, range(3), "stock", ROUNDING)
    assert any((cluster.scratch / "project/checkpoints").glob("*/lightship_run.json"))


def test_a_drain_saves_and_a_resume_goes_on(new_cluster):
    first, second = new_cluster(), new_cluster()
    stock = first.start(train, stock=True, epochs=3)
    drained = first.start(train, epochs=3, drain_at=7, save=True).wait(75)
    replicas = second.run(train, 3, epochs=3, resume=True)
    assert replicas[0].events("step")[0]["step"] == drained.events("step")[-1]["step"] + 1
    stock.wait()
    assert_same_weights(first.scratch, range(3), "stock", ROUNDING)


def test_a_primary_that_exits_early_does_not_end_the_job(cluster):
    cluster.options.update(min_replicas=2)
    stock = cluster.start(train, stock=True, epochs=3)
    primary, other = cluster.start(train, 0, fail_at=0), cluster.start(train, 1, epochs=3)
    assert "before the others" in primary.wait(1)[0].output
    for each in (stock, other, cluster.start(train, 0, epochs=3)):
        each.wait()
    assert_same_weights(cluster.scratch, range(2), "stock", ROUNDING)


def prepared(scheduled=False):
    import torch

    from lightship.accelerate import Accelerator
    from training import rows, sgd, small_model

    accelerator, model = Accelerator(gradient_accumulation_steps=4, cpu=True), small_model()
    optimizer = sgd(model)
    if scheduled:
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    loader = torch.utils.data.DataLoader(rows(0, count=24), 2, shuffle=True)
    return accelerator, *accelerator.prepare(model, optimizer, loader)


@on_replicas(2)
def test_a_peek_a_skipped_batch_and_a_trigger():
    import torch

    from training import me

    accelerator, model, optimizer, loader = prepared()
    assert next(iter(loader)).shape == (2, 3)
    with torch.no_grad():
        assert len([*loader]) == len(loader) == 12
    triggered = []
    for turn, batch in enumerate(loader):
        if me() == 1 and turn == 1:
            accelerator.set_trigger()
            continue  # It is the last of the step, on this replica.
        accelerator.backward(model(batch).sum())
        optimizer.step()
        triggered += [accelerator.global_step] * accelerator.check_trigger()
    assert triggered == [1] and accelerator.global_step == 3
    accelerator.end_training()  # It compares the replicas.


@on_replicas(1)
def test_misuse():
    from lightship import UsageError
    from lightship.accelerate import Accelerator

    with pytest.raises(UsageError, match="cannot train with DeepSpeed"):
        Accelerator(deepspeed_plugin=object())
    with pytest.raises(UsageError, match="scheduler that is not prepared"):
        next(iter(prepared(scheduled=True)[-1]))
    accelerator, model, optimizer, loader = prepared()
    with pytest.raises(UsageError, match="has not called accelerator"):
        list(loader)
    with pytest.raises(UsageError, match="a second time"):
        for batch in loader:
            accelerator.backward(model(batch).sum())
            optimizer.step()
            accelerator.backward(model(batch).sum())
    with pytest.raises(UsageError, match="by its own count"):
        for batch in loader:
            accelerator.backward(model(batch).sum())
    with pytest.raises(UsageError, match="too late"):
        accelerator.register_for_checkpointing(optimizer)
    accelerator.end_training()
    with pytest.raises(UsageError, match="cannot train again"):
        next(iter(loader))


def test_the_example(job, tmp_path):
    """It has no end_training(), so the job ends as the scripts exit."""
    output = run_example(job, "accelerate_loop.py", "--epochs", "4", "--output", tmp_path)
    found = re.findall(r"step (\d+): loss ([0-9.]+)", output)
    assert [int(step) for step, _ in found] == [38, 76, 114, 152] and float(found[-1][1]) < 0.1
    assert (tmp_path / "model.safetensors").exists() and "WARNING" not in output
