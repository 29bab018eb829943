"""A Lightning script with many settings, which runs alone as stock Lightning or as a replica."""

import datetime
import json
import os
import runpy
import signal
import sys

import lightning as L
import torch
import torchmetrics
from lightning.pytorch import callbacks, loggers
from torch.optim import lr_scheduler
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    TensorDataset,
)

import harness
from adapters import save_weights, suffer
from lightship.lightning import LightshipStrategy
from lightship.torch._run import Run
from trainer import emit, pause
from training import die, losses, me, rows, scratch, small_model

# An epoch has 25 batches, and the last is short. So two replicas have none in its fifth step.
SAMPLES, BATCH, ACCUMULATION = 98, 4, 6


def dataset(count=SAMPLES, key=0):
    return TensorDataset(rows(key, count=count), torch.arange(count))


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(dataset(4 * BATCH * ACCUMULATION))


class Module(L.LightningModule):
    def __init__(self, schedule="step", dtype="float64", values=0, stop_at=None, collects=False):
        super().__init__()
        self.save_hyperparameters()
        self.layers = small_model().to(getattr(torch, dtype))
        self.mean = torchmetrics.MeanMetric()

    def forward(self, batch):
        return losses(self.layers, batch[0].to(self.layers[0].weight.dtype)).mean()

    def on_train_epoch_start(self):
        self.scale, self.seen = 1 + self.current_epoch % 2, []  # No heal carries these.
        if self.hparams.schedule == "by hand":
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def training_step(self, batch, batch_idx):
        loss = self(batch) * self.scale
        self.log("loss", loss, on_step=True, on_epoch=True, prog_bar=True, sync_dist=True)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("samples", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
        self.mean(loss.detach())
        self.log("metric", self.mean, on_epoch=self.hparams.collects)
        self.seen.append(loss.detach())
        self.log_dict({f"value{index}": 1.0 * index for index in range(self.hparams["values"])})
        if [self.global_step, batch_idx % ACCUMULATION] == self.hparams.stop_at:
            self.trainer.should_stop = True
        return {"loss": loss, "ids": batch[1]}

    def validation_step(self, batch):
        self.log("val_loss", self(batch))

    def test_step(self, batch):
        self.log("test_loss", self(batch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.1, 0.9)
        kind = self.hparams.schedule
        if kind == "by hand":
            return optimizer
        if kind == "plateau":
            plateau = lr_scheduler.ReduceLROnPlateau(
                optimizer, factor=0.8, patience=0, threshold=0.1
            )
            return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]
        decay = lr_scheduler.ExponentialLR(optimizer, 0.98)
        return [optimizer], [{"scheduler": decay, "interval": kind}]


class Watch(L.Callback):
    """Tells the test what a script can see."""

    def __init__(self, name):
        self.name, self.epochs = name, 0

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1

    def on_train_batch_start(self, trainer, module, batch, number):
        run = getattr(trainer.strategy, "_run", None)
        if run and not run.replica.batches():
            return  # The batch is only for the hooks of a replica that has none.
        emit(
            "batch",
            place=[trainer.current_epoch, number],
            step=trainer.global_step,
            total=trainer.fit_loop.total_batch_idx,
            rate=trainer.optimizers[0].param_groups[0]["lr"],
            samples=batch[0][:, 0].tolist(),
        )

    def on_validation_end(self, trainer, module):
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            emit("validated", step=trainer.global_step, metrics=numbers(trainer.callback_metrics))

    def on_fit_end(self, trainer, module):
        save_weights(module, self.name)
        best = trainer.checkpoint_callback
        emit("zero", zero=trainer.is_global_zero)
        emit(
            "end",
            counters=[trainer.global_step, trainer.current_epoch, self.epochs],
            best=best
            and sorted(map(os.path.basename, [*best.best_k_models, best.best_model_path])),
            metrics=numbers(trainer.callback_metrics),
        )

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, saved):
        self.epochs = saved["epochs"]


class ReadsOutputs(L.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, number):
        assert torch.equal(outputs["ids"], batch[1])


class Collects(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.log("median", torch.stack(module.seen).median())


class Finetunes(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.layers[0], optimizer)


class Waits(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 12 and not trainer.fit_loop._should_accumulate():
            pause()


class Dies(L.Callback):
    """The primary dies before it has logged or saved the last validation."""

    def on_validation_start(self, trainer, module):
        last = trainer.current_epoch + 1 == trainer.max_epochs
        if last and trainer.is_global_zero and isinstance(trainer.strategy, LightshipStrategy):
            die()


class Freezes(L.Callback):
    """The first primary stops until the test wakes it: in its third step, or in its first save."""

    def __init__(self, saving):
        self.saving = saving

    def on_train_batch_start(self, trainer, *_):
        if not self.saving and trainer.global_step == 2:
            self.freeze(trainer)

    def on_save_checkpoint(self, trainer, *_):
        self.freeze(trainer)

    def freeze(self, trainer):
        if trainer.is_global_zero and not (mark := scratch() / "frozen").exists():
            mark.touch()
            emit("frozen")
            os.kill(os.getpid(), signal.SIGSTOP)


class Lags(L.Callback):
    """The others come to a save after the primary has made it, and no lighthouse answers them."""

    def on_train_epoch_end(self, trainer, module):
        if not trainer.is_global_zero:
            Run.agree = lambda run, value, about="": value
            harness.wait_until(lambda: any(scratch().rglob("last.ckpt")))


class FillsDisk(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        def fail(*_, **__):
            raise OSError("no space is left")

        if trainer.current_epoch:
            trainer.strategy.checkpoint_io.save_checkpoint = fail


class Curriculum(L.LightningDataModule):
    """It has a state that decides the training."""

    def __init__(self, training, validation):
        super().__init__()
        self.train_dataloader, self.val_dataloader = lambda: training, lambda: validation
        self.level = 0

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] / (1 + self.level), batch[1]]

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, saved):
        self.level = saved["level"]


class Promotes(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.datamodule.level += 1


class Noisy(L.Callback):
    """Validates differently on each replica, as a GPU may."""

    def on_validation_epoch_end(self, trainer, module):
        module.log("noise", float(torch.tensor(me() + 1.0 * trainer.current_epoch).sin()))


CALLBACKS = {
    "top": lambda: callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True),
    "steps": lambda: callbacks.ModelCheckpoint(
        every_n_train_steps=3, save_top_k=-1, save_last="link"
    ),
    "last": lambda: callbacks.ModelCheckpoint(scratch() / "checkpoints", save_last=True),
    "clock": lambda: callbacks.ModelCheckpoint(
        train_time_interval=datetime.timedelta(milliseconds=50), save_top_k=1
    ),
    "early": lambda: callbacks.EarlyStopping("val_loss", min_delta=10, patience=6),
    "noisy": Noisy,
    "average": lambda: callbacks.EMAWeightAveraging(decay=0.9),
    "tqdm": callbacks.TQDMProgressBar,
    "rich": callbacks.RichProgressBar,
    "outputs": ReadsOutputs,
    "collects": Collects,
    "finetunes": Finetunes,
    "rates": callbacks.LearningRateMonitor,
    "waits": Waits,
    "dies": Dies,
    "freezes in a step": lambda: Freezes(saving=False),
    "freezes in a save": lambda: Freezes(saving=True),
    "lags": Lags,
    "fills disk": FillsDisk,
    "promotes": Promotes,
}


def numbers(metrics):
    return {name: float(value) for name, value in metrics.items()}


def train(
    stock=False,
    kills=0,
    module=None,
    using=(),
    streamed=False,
    workers=0,
    tensorboard=False,
    resume=None,
    then=False,
    options=None,
    **settings,
):
    """`using` has names of CALLBACKS. `settings` are the Trainer's."""
    suffer(kills) if kills else None
    folder = scratch() / ("stock" if stock else "job")
    L.seed_everything(0)
    order = DistributedSampler(dataset(), num_replicas=1, rank=0)  # Stock's order is then ours.
    source = {"dataset": Streamed()} if streamed else {"dataset": dataset(), "sampler": order}
    training = DataLoader(**source, batch_size=BATCH, num_workers=workers)
    validation = DataLoader(dataset(10, key=1), batch_size=BATCH)
    chosen = [CALLBACKS[name]() for name in using]
    defaults = {"accumulate_grad_batches": ACCUMULATION, "log_every_n_steps": 1}
    trainer = L.Trainer(
        strategy="auto" if stock else LightshipStrategy(**options or {}),
        callbacks=[Watch("stock" if stock else None), *chosen],
        logger=[loggers.CSVLogger(folder)]
        + ([loggers.TensorBoardLogger(folder, name="board")] if tensorboard else []),
        enable_progress_bar=bool({"tqdm", "rich"} & {*using}),
        enable_model_summary=False,
        **defaults | settings,
    )
    model = Module(**module or {})
    data = [Curriculum(training, validation)] if "promotes" in using else [training, validation]
    try:
        trainer.fit(model, *data, ckpt_path=resume)
    except SystemExit as error:
        sys.stdout.flush()
        os._exit(error.code or 0)
    if then:
        use(trainer, model, validation, folder)


def use(trainer, model, data, folder):
    """What scripts do with a trained model."""
    trainer.save_checkpoint(folder / "final.ckpt")
    loaded = Module.load_from_checkpoint(folder / "final.ckpt")
    results = [
        *trainer.validate(loaded, data, verbose=False),
        *trainer.test(model, data, ckpt_path="best", verbose=False),
        {"predicted": float(sum(trainer.predict(model, data)))},
    ]
    emit("used", results=results)


def evaluate_without_fit(stock=False):
    strategy = "auto" if stock else LightshipStrategy()
    trainer = L.Trainer(strategy=strategy, logger=False, enable_progress_bar=False)
    model, data = Module(), DataLoader(dataset(10), batch_size=BATCH)
    results = [*trainer.validate(model, data), *trainer.test(model, data)]
    emit("used", results=[*results, float(sum(trainer.predict(model, data)))])


def run_unchanged(path, arguments, stock=False, kills=0):
    """Runs a script with a Watch. As `stock` it shuffles as orders.json says that the job did."""
    suffer(kills) if kills else None
    name, make = "stock" if stock else None, L.Trainer
    L.Trainer = lambda callbacks, **rest: make(callbacks=[Watch(name), *callbacks], **rest)
    if stock:
        orders = iter(json.loads((scratch() / "orders.json").read_text()))

        def replay(sampler):
            firsts = sampler.data_source.tensors[0][:, 0].tolist()
            order = [firsts.index(sample) for sample in next(orders)]
            assert sorted(order) == list(range(len(firsts))), "a pass must have each sample once"
            yield from order

        RandomSampler.__iter__ = replay
    sys.argv = [path, *arguments, "--output", str(scratch() / (name or "job"))]
    runpy.run_path(path, run_name="__main__")
