"""distilgpt2 with LoRA under TRL's SFTTrainer. scripts/acceptance frameworks runs it."""

import argparse
from pathlib import Path

import pytest

import harness
from adapters import assert_same_logs, assert_same_weights, through_kills
from fork_server import ForkServer

MODEL = "distilbert/distilgpt2"
# TRL takes these from the batches that one process has seen.
OWN_METRICS = {"entropy", "mean_token_accuracy", "num_tokens"}


def train(stock=False, kills=0):
    import datasets
    import peft
    import transformers
    import trl

    import adapters
    from lightship.transformers import TrainerMixin
    from trainer import emit
    from training import me, scratch
    from transformers_runs import Watch

    class SFTTrainer(TrainerMixin, trl.SFTTrainer):
        pass

    class Shared(Watch):
        def on_log(self, args, state, control, logs, **_):
            super().on_log(args, state, control, shared(logs))

    def shared(logs):
        return {name: value for name, value in logs.items() if name not in OWN_METRICS}

    if not stock:
        adapters.suffer(kills)
    transformers.set_seed(0)
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    lines = [line.strip() for line in Path(argparse.__file__).read_text().splitlines()]
    texts = [line for line in lines if len(line) > 30][:110]
    trainer = (trl.SFTTrainer if stock else SFTTrainer)(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, **dropout),
        trl.SFTConfig(
            str(scratch() / ("stock" if stock else "out")),
            num_train_epochs=3,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=3,
            max_length=16,
            optim="sgd",
            learning_rate=0.05,
            logging_steps=1,
            save_steps=25,
            use_cpu=True,
            bf16=False,
            disable_tqdm=True,
        ),
        train_dataset=datasets.Dataset.from_dict({"text": texts}),
        peft_config=peft.LoraConfig(r=4, fan_in_fan_out=True, task_type="CAUSAL_LM"),
        callbacks=[Shared({})],
    )
    trainer.train()
    trainer.save_model()
    adapters.save_weights(trainer.model, "stock" if stock else me())
    history = [*map(shared, trainer.state.log_history)]
    emit("end", step=trainer.state.global_step, history=history, zero=trainer.args.should_save)


def load():
    import peft

    import adapters
    from training import scratch

    model = peft.AutoPeftModelForCausalLM.from_pretrained(scratch() / "out", is_trainable=True)
    adapters.save_weights(model, "loaded")


@pytest.fixture(scope="module")
def fork_server():
    server = ForkServer(modules=["lightship.transformers", "peft", "trl.trainer.sft_trainer"])
    yield server
    server.close()


@pytest.mark.timeout(1800)
def test_lora_through_ten_kills(cluster, monkeypatch):
    monkeypatch.setattr(harness, "PATIENCE", 900)
    stock = cluster.start(train, stock=True).wait()
    lives, ended = through_kills(cluster, train, 10)
    print("RESULT: apart by", assert_same_weights(cluster.scratch, range(3), "stock", 1e-4))
    assert_same_logs(lives, ended, stock[0], lost=5, tolerance=1e-3)
    losses = [each["loss"] for each in stock.events("end")[0]["history"][:-1]]
    assert sum(losses[-37:]) < 0.95 * sum(losses[:37])
    cluster.start(load).wait()
    assert_same_weights(cluster.scratch, ["loaded"], 0, tolerance=0)
