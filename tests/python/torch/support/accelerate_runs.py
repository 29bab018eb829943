"""The usual loop under either Accelerator. Only trainers import this, since that takes seconds."""

import atexit
import os
import signal
import sys

import accelerate
import torch
from accelerate.tracking import GeneralTracker
from accelerate.utils import ProjectConfiguration
from torch.utils.data import DataLoader

import adapters
import lightship.accelerate
from trainer import emit
from training import me, scratch
from transformers_runs import Streamed, fsdp_on_the_cpu, gpt2, sample


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "test", False, None

    def start(self):
        self.report = emit

    def log(self, values, step):
        self.report("log", step=step, logs=values)


class Shuffled(torch.utils.data.Sampler):
    """The same order under either Accelerator."""

    def __init__(self, length):
        self.length, self.epoch = length, 0

    def __len__(self):
        return self.length

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        generator = torch.Generator().manual_seed(self.epoch)
        return iter(torch.randperm(self.length, generator=generator).tolist())


def train(
    stock=False,
    kills=0,
    name=None,
    epochs=6,
    samples=50,
    batch_size=2,
    streamed=False,
    workers=0,
    plateau=False,
    bare=False,
    save=False,
    resume=False,
    jump=False,
    sharded=False,
    fail_at=None,
    drain_at=None,
    last_step=None,
    log_with=None,
    **settings,
):
    """A `bare` loop is one without accumulation, which never looks at `sync_gradients`."""
    if not stock:
        adapters.suffer(kills)
    adapters.as_if_launched()
    if sharded:
        fsdp_on_the_cpu(None)
        settings["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2)
    project = ProjectConfiguration(
        str(scratch() / "project"), automatic_checkpoint_naming=True, total_limit=3
    )
    accelerator = (accelerate if stock else lightship.accelerate).Accelerator(
        **{"gradient_accumulation_steps": 1 if bare else 6, "cpu": True} | settings,
        log_with=log_with or Tracker(),
        project_config=project,
        step_scheduler_with_optimizer=not plateau,
    )
    accelerator.init_trackers("test")
    model = gpt2() if "mixed_precision" in settings else gpt2().double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    schedulers = torch.optim.lr_scheduler
    scheduler = schedulers.ExponentialLR(optimizer, 0.99)
    if plateau:
        scheduler = schedulers.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=0.02)
    data = Streamed(samples) if streamed else [*map(sample, range(samples))]
    order = None if streamed else Shuffled(samples)
    loader = DataLoader(data, batch_size, sampler=order, num_workers=workers, collate_fn=collate)
    validation = DataLoader([*map(sample, range(1001, 1008))], 4, collate_fn=collate)
    if not streamed:
        validation = accelerator.prepare(validation)  # The one that shuffles is for training.
    model, optimizer, loader, validation, scheduler = accelerator.prepare(
        model, optimizer, loader, validation, scheduler
    )
    if resume:
        accelerator.load_state()
    step = 0
    for epoch in accelerator.epochs(epochs) if resume or jump else range(epochs):
        model.train()
        for batch in loader:
            if bare:
                optimizer.zero_grad()
                accelerator.backward(model(**batch).loss)
                accelerator.clip_grad_norm_(model.parameters(), 0.8)
                optimizer.step()
                scheduler.step()
                continue
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.8)
                optimizer.step()
                if not plateau:
                    scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                step = step + 1 if stock else accelerator.global_step
                rate = optimizer.param_groups[0]["lr"]
                emit("step", step=step, rate=rate)
                accelerator.log({"rate": rate}, step=step)
                if step == drain_at:
                    os.kill(os.getpid(), signal.SIGTERM)
                if step == last_step:
                    break
        model.eval()
        with torch.no_grad():
            losses = [accelerator.gather(model(**batch).loss).mean() for batch in validation]
        loss = sum(losses) / len(losses)
        accelerator.log({"validation": loss.item(), "epoch": epoch}, step=step)
        if plateau:
            scheduler.step(loss)
        if save == "on the main process" and accelerator.is_main_process:
            accelerator.save_state()
        if save is True:
            accelerator.save_state()
        if epoch == fail_at and accelerator.is_main_process:
            try:
                sys.exit("out of memory")
            finally:
                atexit._run_exitfuncs()  # A forked trainer would do without.
        if step == last_step:
            break
    adapters.save_weights(model, name or ("stock" if stock else me()))
    accelerator.end_training()
    zero, wrapper = accelerator.is_main_process, type(model).__name__
    emit("end", step=step, history=[], zero=zero, wrapper=wrapper)


def collate(samples):
    """Every token is a label, so that no batch has a loss that is not a number."""
    tokens = torch.stack([each["input_ids"] for each in samples])
    return {"input_ids": tokens, "labels": tokens}
