"""Scripts that LightshipStrategy refuses, each under the words that its error must have."""

import importlib
import os
import sys

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader

from lightning_script import Module, dataset
from lightship import UsageError
from lightship.lightning import LightshipStrategy


def fit(module=Module, data=None, package=L, options=None, **settings):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy = LightshipStrategy(**options or {})
    trainer = package.Trainer(strategy=strategy, max_epochs=2, **quiet, **settings)
    trainer.fit(module(), data or loader())
    return trainer


def loader():
    return DataLoader(dataset(8), batch_size=4)


def having(**members):
    return type("Changed", (Module,), members)


def manual():
    module = Module()
    module.automatic_optimization = False
    return module


def with_two_ranks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "WORLD_SIZE", "2")
        fit()


def change_accumulation(module):
    module.trainer.accumulate_grad_batches += 1


class TwoPasses(torch.optim.SGD):
    def step(self, closure):
        closure()
        super().step(closure)


def optimized_by(kind):
    return having(configure_optimizers=lambda module: kind(module.parameters(), lr=0.1))


def using(callback):
    return lambda: fit(callbacks=[callback()])


BEFORE_JOINING = {
    "devices=2": lambda: fit(accelerator="cpu", devices=2),
    "num_nodes=2": lambda: fit(num_nodes=2),
    "WORLD_SIZE=2": with_two_ranks,
    "sync_batchnorm": lambda: fit(sync_batchnorm=True),
    "pytorch_lightning": lambda: fit(package=importlib.import_module("pytorch_lightning")),
    "manual optimization": lambda: fit(manual),
    "dataloader_iter": lambda: fit(having(training_step=lambda self, dataloader_iter: None)),
    "reload_dataloaders_every_n_epochs": lambda: fit(reload_dataloaders_every_n_epochs=1),
    "LBFGS": lambda: fit(optimized_by(torch.optim.LBFGS)),
    "several DataLoaders": lambda: fit(data={"a": loader(), "b": loader()}),
    "BatchSizeFinder": using(callbacks.BatchSizeFinder),
    "LearningRateFinder": using(callbacks.LearningRateFinder),
    "GradientAccumulationScheduler": using(lambda: callbacks.GradientAccumulationScheduler({1: 2})),
    "ModelPruning": using(lambda: callbacks.ModelPruning("l1_unstructured")),
    "StochasticWeightAveraging": using(lambda: callbacks.StochasticWeightAveraging(0.1)),
    "batches_per_replica": lambda: fit(options={"batches_per_replica": 2}),
}
IN_THE_JOB = {
    "closure twice": lambda: fit(optimized_by(TwoPasses)),
    "-1 from on_train_batch_start": lambda: fit(having(on_train_batch_start=lambda *_: -1)),
    "change of accumulate_grad_batches": lambda: fit(
        having(on_train_epoch_end=change_accumulation)
    ),
    "second fit": lambda: fit().fit(Module(), loader()),
}


def assert_refused(case=None):
    """A process joins only one job, so it takes one `case` of those, or all the others."""
    for words, attempt in ({case: IN_THE_JOB[case]} if case else BEFORE_JOINING).items():
        with pytest.raises(UsageError, match=words):
            attempt()


def assert_import_needs_its_hooks():
    del L.pytorch.loops._AutomaticOptimization._optimizer_step
    for name in [name for name in sys.modules if name.startswith("lightship.lightning")]:
        del sys.modules[name]
    with pytest.raises(ImportError, match=r"_optimizer_step.*lightship\[lightning\]"):
        importlib.import_module("lightship.lightning")
