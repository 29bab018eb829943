"""The settings of a Trainer that a job of several replicas cannot honour."""

import os
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader

from lightship._errors import UsageError

_BEFOREHAND = "run it beforehand, without this strategy"
_ONE_DEVICE = "a replica has one device. Give each device a replica of its own, with devices=1"
_CONSTANT = "every step has the same number of batches. Keep accumulate_grad_batches constant"
_CLOSURE = "a step's gradients are computed once. Use an optimizer that needs no second pass"
_CALLBACKS = {
    callbacks.BatchSizeFinder: _BEFOREHAND,
    callbacks.LearningRateFinder: _BEFOREHAND,
    callbacks.GradientAccumulationScheduler: _CONSTANT,
    callbacks.ModelPruning: "a joiner would have other parameters. Prune before fit or after it",
    callbacks.StochasticWeightAveraging: "a joiner would lack its scheduler. Use WeightAveraging",
}


def refuse(what: str, why: str) -> NoReturn:
    raise UsageError(f"LightshipStrategy does not support {what}: {why}")


def check_hardware(
    accelerator: object, devices: Sequence[object], nodes: int, layer_sync: object
) -> None:
    if type(accelerator).__module__.startswith("pytorch_lightning."):
        refuse("pytorch_lightning", "import lightning.pytorch in its place, which is the same")
    if len(devices) > 1:
        refuse(f"devices={len(devices)}", _ONE_DEVICE)
    if nodes > 1:
        refuse(f"num_nodes={nodes}", _ONE_DEVICE)
    if (ranks := os.environ.get("WORLD_SIZE", "1")) != "1":
        refuse(f"WORLD_SIZE={ranks}", _ONE_DEVICE)
    if layer_sync is not None:
        refuse("sync_batchnorm", "its statistics cannot span replicas. Leave it out")


def check_script(trainer: Trainer) -> None:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        refuse("manual optimization", "use automatic optimization, or lightship.torch.Replica")
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        refuse("training_step(dataloader_iter)", "the replicas share batches. Take a batch")
    if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
        refuse("reload_dataloaders_every_n_epochs", "give the sampler or dataset a set_epoch")
    for kind, why in _CALLBACKS.items():
        if any(isinstance(callback, kind) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            refuse(kind.__name__, why)


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        refuse("LBFGS", _CLOSURE)


def refuse_second_closure() -> NoReturn:
    refuse("an optimizer that calls its closure twice", _CLOSURE)


def check_accumulation(trainer: Trainer, size: int) -> None:
    if trainer.accumulate_grad_batches != size:
        refuse("a change of accumulate_grad_batches", _CONSTANT)


def only_loader(trainer: Trainer) -> DataLoader[Any]:
    loader = trainer.train_dataloader
    if isinstance(loader, dict | list | tuple):
        refuse(
            f"a {type(loader).__name__} as the training data, such as of several DataLoaders",
            "give one DataLoader, over a ConcatDataset or a StackDataset if need be",
        )
    return loader  # type: ignore[return-value]
