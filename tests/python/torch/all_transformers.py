"""lightship.transformers against the stock Trainer. scripts/acceptance frameworks runs it."""

import json
import re
import shutil
import signal

import pytest

import harness
from adapters import (
    assert_same_logs,
    assert_same_weights,
    assert_tensorboard_went_on,
    run_example,
    through_kills,
)
from cluster import wait
from training import warnings_of

# Transformers computes the loss in float32, whatever the model has.
ROUNDING = 1e-6


@pytest.fixture
def fork_server(framework_server):
    return framework_server


def train(**keywords):
    import transformers_runs

    transformers_runs.train(**keywords)


def compare(cluster, kills, ranks=1, tolerance=ROUNDING, stock_has=None, **settings):
    stock = cluster.start(train, stock=True, **settings | (stock_has or {}))
    lives, ended = through_kills(cluster, train, kills, ranks, **settings)
    stock.wait()
    print("RESULT: apart by", assert_same_weights(cluster.scratch, range(3), "stock", tolerance))
    assert_same_logs(lives, ended, stock[0], (kills + 1) // 2, tolerance=200 * tolerance)
    assert not [line for life in lives for line in warnings_of([life]) if "heal" not in line]
    return ended


def test_ten_kills(cluster):
    settings = {"eval_strategy": "steps", "eval_steps": 7, "save_strategy": "epoch"}
    ended = compare(cluster, 10, num_train_epochs=30, learning_rate=0.05, **settings)
    assert ended[0].events("end")[0]["wrapper"] == "GPT2LMHeadModel"
    saved = {path.name for path in (cluster.scratch / "out").glob("checkpoint-*")}
    assert saved == {f"checkpoint-{step}" for step in range(5, 151, 5)}


@pytest.mark.parametrize(
    "settings",
    [
        {"variant": "mean_losses", "per_device_train_batch_size": 4, "samples": 100},
        {"variant": "own_loss"},
        {"variant": "accuracy", "eval_strategy": "epoch", "eval_on_start": True},
        {"variant": "lora", "gradient_checkpointing": True},
        {"gradient_checkpointing": True, "label_smoothing_factor": 0.1},
        {"dataloader_num_workers": 1, "dataloader_drop_last": True, "samples": 51},
        {"train_sampling_strategy": "sequential", "num_train_epochs": 6.5, "logging_steps": 4},
        {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-4, "weight_decay": 0.1},
        {"gradient_accumulation_steps": 3, "samples": 26},
        {"streamed": True, "samples": 1000, "max_steps": 30},
        {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "factor": 0.8, "threshold": 0.02},
            "eval_strategy": "epoch",
        },
    ],
    ids=lambda settings: "-".join(map(str, next(iter(settings.items())))),
)
def test_settings(cluster, settings):
    compare(cluster, 2, **{"num_train_epochs": 7} | settings)


def test_bfloat16(cluster):
    compare(cluster, 2, tolerance=3e-3, num_train_epochs=6, bf16=True, learning_rate=0.05)


@pytest.mark.parametrize(
    "settings",
    [{"config": {"resid_pdrop": 0.2}}, {"streamed": "in shards", "samples": 100}],
    ids=["dropout", "shards"],
)
def test_what_the_stock_trainer_draws_otherwise_does_not_depend_on_faults(new_cluster, settings):
    settings = {"max_steps": 30, **settings}
    alone, cluster = new_cluster(), new_cluster()
    alone.run(train, name="alone", **settings)
    through_kills(cluster, train, 2, **settings)
    assert_same_weights(cluster.scratch, range(3), "alone", ROUNDING)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_two_ranks_in_a_replica(cluster, sharded):
    settings = {"num_train_epochs": 8, "samples": 48, "per_device_train_batch_size": 1}
    stock_has = {"per_device_train_batch_size": 2}
    if sharded:
        settings |= {"variant": "fsdp_on_the_cpu", "fsdp": True}
        stock_has |= {"variant": None, "fsdp": None}
    settings |= {"save_strategy": "epoch", "optim": "adamw_torch", "learning_rate": 1e-3}
    compare(cluster, 2, ranks=2, stock_has=stock_has, adam_epsilon=1e-4, **settings)
    assert (cluster.scratch / "out/model.safetensors").exists()


def test_tensorboard_goes_on_under_each_new_primary(cluster):
    through_kills(cluster, train, 2, max_steps=30, report_to="tensorboard")
    assert_tensorboard_went_on(cluster, "out", "train/grad_norm", 30)


def test_early_stopping_and_the_best_model(cluster):
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 4}
    settings |= {"save_steps": 4, "load_best_model_at_end": True, "save_total_limit": 2}
    ended = compare(cluster, 2, num_train_epochs=100, patience=7, tolerance=1e-5, **settings)
    (end,) = ended[0].events("end")
    assert end["step"] == end["best"] + 7 * 4 < 500
    saved = {path.name for path in (cluster.scratch / "out").glob("*checkpoint*")}
    assert saved == {f"checkpoint-{end['best']}", f"checkpoint-{end['step']}"}
    state = json.loads((cluster.scratch / f"out/{max(saved)}/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == f"{cluster.scratch}/out/checkpoint-{end['best']}"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_drain_saves_and_a_resume_goes_on(new_cluster, streamed):
    settings = {"max_steps": 13, "streamed": streamed, "samples": 200 if streamed else 50}
    first, second = new_cluster(), new_cluster()
    stock = first.start(train, stock=True, **settings)
    drained = first.start(train, resume=True, fate={"7": "drain"}, **settings).wait(75)
    assert not drained.events("end") and not (first.scratch / "out/model.safetensors").exists()
    (saved,) = (first.scratch / "out").iterdir()
    step = int(saved.name.removeprefix("checkpoint-"))
    assert step == drained.events("step")[-1]["step"]
    (first.scratch / "out/checkpoint-12").mkdir()  # A callback's, of a save that never ended.
    replicas = second.run(train, 3, resume=True, **settings)
    assert replicas[0].events("step")[0]["step"] == step + 1
    stock.wait()
    assert_same_weights(first.scratch, range(3), "stock", ROUNDING)


def test_checkpoints_pass_between_the_stock_trainer_and_this_one(new_cluster):
    settings = {"max_steps": 13, "save_strategy": "steps", "save_steps": 7}
    cluster = new_cluster()
    cluster.start(train, stock=True, **settings).wait()
    cluster.run(train, 2, resume=str(cluster.scratch / "stock/checkpoint-7"), **settings)
    assert_same_weights(cluster.scratch, range(2), "stock", ROUNDING)
    new_cluster().run(train, 2, **settings)
    ours = str(cluster.scratch / "out/checkpoint-7")
    cluster.start(train, stock=True, name="resumed", resume=ours, **settings).wait()
    assert_same_weights(cluster.scratch, ["resumed"], "stock", ROUNDING)
    assert b"lightship" not in (cluster.scratch / "out/training_args.bin").read_bytes()


def test_the_primary_dies_after_the_last_commit(cluster):
    cluster.options.update(min_replicas=2)
    settings = {"max_steps": 30, "save_strategy": "steps", "save_steps": 100}
    replicas = cluster.start_all(train, 3, fate={"30": "die"}, **settings)
    for replica in replicas:
        replica[0].wait_for("step", step=30)
    exits = sorted(ending(replica) for replica in replicas)
    assert exits == [-signal.SIGKILL, 0, 0]
    assert (cluster.scratch / "out/checkpoint-30/trainer_state.json").exists()
    assert (cluster.scratch / "out/model.safetensors").exists()


def ending(replica):
    ended = harness.wait_until(replica[0]._ending)
    return ended.si_status if ended.si_code == 1 else -ended.si_status


def test_a_replica_that_comes_after_the_end_saves_nothing(cluster):
    cluster.options.update(run_id="one")
    wait([cluster.start(train, max_steps=3)])
    shutil.rmtree(cluster.scratch / "out")
    late = cluster.start(train, 1, max_steps=3).wait()
    assert "finished without it" in late[0].output
    assert not late.events("end") and not any((cluster.scratch / "out").iterdir())


def test_global_batches_takes_the_place_of_the_accumulation(cluster):
    stock = cluster.start(train, stock=True, num_train_epochs=2)
    cluster.options.update(global_batches=6)
    cluster.run(train, 3, num_train_epochs=2, gradient_accumulation_steps=1)
    stock.wait()
    assert_same_weights(cluster.scratch, range(3), "stock", ROUNDING)


def test_more_replicas_than_batches(cluster):
    settings = {"max_steps": 6, "gradient_accumulation_steps": 1}
    stock = cluster.start(train, stock=True, **settings)
    replicas = cluster.run(train, 3, **settings)
    stock.wait()
    assert_same_weights(cluster.scratch, range(3), "stock", ROUNDING)
    (warning,) = [line for replica in replicas for line in warnings_of(replica)]
    assert "some are idle" in warning


@pytest.mark.parametrize(
    ("name", "value"),
    [("auto_find_batch_size", True), ("enable_jit_checkpoint", True), ("optim", "adalomo")],
)
def test_refusals(cluster, name, value):
    output = cluster.start(train, **{name: value}).wait(1)[0].output
    assert f"UsageError: Lightship cannot train with {name}" in output


def misuse():
    import transformers

    from lightship import UsageError
    from lightship.transformers import Trainer, TrainerMixin
    from transformers_runs import gpt2

    with pytest.raises(UsageError, match="must come first"):
        type("Wrong", (transformers.Seq2SeqTrainer, TrainerMixin), {})
    args = transformers.TrainingArguments("unused", use_cpu=True)
    args.deepspeed = "config.json"  # The arguments themselves would want it installed.
    with pytest.raises(UsageError, match="cannot train with DeepSpeed"):
        Trainer(gpt2(), args)


def test_misuse(cluster):
    cluster.run(misuse)


def test_the_example(job, tmp_path):
    output = run_example(job, "transformers_trainer.py", "--steps", "30", "--output", tmp_path)
    first, _, last = map(float, re.findall(r"{'loss': '([0-9.]+)", output))
    assert last < first - 0.5
    assert (tmp_path / "model.safetensors").exists() and (tmp_path / "checkpoint-30").exists()
