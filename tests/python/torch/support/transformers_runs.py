"""A small GPT-2 under either Trainer. Only trainers import this, since that takes seconds."""

import os

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

import adapters
import lightship.transformers
from trainer import emit
from training import die, me, scratch

LENGTH = 12


def gpt2(seed=0, **config):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 50, "n_positions": LENGTH, "n_embd": 16, "n_layer": 2, "n_head": 2}
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes | dropout | ids | config))


def sample(number):
    """Its first two tokens spell its number, and from none to most of its labels count."""
    tokens = torch.randint(50, (LENGTH,), generator=torch.Generator().manual_seed(number))
    tokens[0], tokens[1] = divmod(number % 2500, 50)
    labels = tokens.clone()
    labels[1 + number % (LENGTH - 1) :] = -100
    return {"input_ids": tokens, "labels": labels}


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return map(sample, range(self.length))


def dataset_of(samples, streamed):
    if streamed == "in shards":
        import datasets

        rows = [{k: v.tolist() for k, v in sample(n).items()} for n in range(samples)]
        return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=6)
    return Streamed(samples) if streamed else [*map(sample, range(samples))]


class Watch(TrainerCallback):
    """As a reporter does, it sets up on process zero, and fails there if it has not."""

    def __init__(self, fate):
        self.fate = fate
        self._initialized = False

    def on_train_begin(self, args, state, control, **_):
        if not self._initialized and state.is_world_process_zero:
            self.report = emit
        self._initialized = True

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero:
            self.report("log", step=state.global_step, logs=logs)

    def on_step_end(self, args, state, control, lr_scheduler, optimizer, **_):
        rate = optimizer.param_groups[0]["lr"]
        emit("step", step=state.global_step, epoch=state.epoch, rate=rate)
        if (fate := self.fate.get(str(state.global_step))) and state.is_world_process_zero:
            del self.fate[str(state.global_step)]
            {"die": die, "drain": lambda: os.kill(os.getpid(), 15)}[fate]()


def train(
    stock=False,
    kills=0,
    name=None,
    samples=50,
    streamed=False,
    resume=None,
    patience=None,
    fate=None,
    config=None,
    variant=None,
    **arguments,
):
    """`fate` has steps at which process zero dies or drains. `variant` names a function here."""
    if not stock:
        adapters.suffer(kills)
    adapters.as_if_launched()
    settings = {
        "output_dir": str(scratch() / ("stock" if stock else "out")),
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 6,
        "optim": "sgd",
        "learning_rate": 0.3,
        "warmup_steps": 2,
        "max_grad_norm": 0.8,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "include_num_input_tokens_seen": "all",
    }
    model = gpt2(**config or {})
    model, keywords = model if arguments.get("bf16") else model.double(), {}
    if variant is not None:
        model, keywords = globals()[variant](model)
    callbacks = [Watch(fate or {})]
    callbacks += [transformers.EarlyStoppingCallback(patience)] if patience else []
    trainer = (transformers if stock else lightship.transformers).Trainer(
        model,
        TrainingArguments(**settings | arguments),
        train_dataset=dataset_of(samples, streamed),
        eval_dataset=[*map(sample, range(1001, 1008))],
        callbacks=callbacks,
        **keywords,
    )
    result = trainer.train(resume_from_checkpoint=resume)
    adapters.save_weights(model, name or ("stock" if stock else me()))
    trainer.save_model()
    state = trainer.state
    emit(
        "end",
        step=state.global_step,
        history=state.log_history,
        loss=result.training_loss,
        best=state.best_global_step,
        zero=trainer.is_world_process_zero(),
        wrapper=type(trainer.model_wrapped).__name__,
    )
    if not stock:
        trainer.replica.close()  # As at an exit, which a forked trainer does without.


def mean_losses(model):
    """As a model does that takes no count of tokens."""
    model.accepts_loss_kwargs = False
    return model, {}


def own_loss(model):
    def loss(outputs, labels, num_items_in_batch):
        scores, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        total = torch.nn.functional.cross_entropy(scores, targets, reduction="sum")
        return total / num_items_in_batch

    return model, {"compute_loss_func": loss}


def accuracy(model):
    def metrics(prediction):
        guesses = prediction.predictions.argmax(-1)[:, :-1]
        return {"accuracy": (guesses == prediction.label_ids[:, 1:]).mean()}

    return model, {"compute_metrics": metrics}


def lora(model):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(model, config), {}


def fsdp_on_the_cpu(model):
    """Accelerate chooses FSDP only on a GPU, so this has it take the CPU's ranks for that."""
    import accelerate

    stock = accelerate.state.AcceleratorState.__init__

    def init(state, *args, fsdp_plugin=None, **kwargs):
        stock(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            accelerate.PartialState().distributed_type = state.distributed_type

    accelerate.state.AcceleratorState.__init__ = init
    return model, {}
