"""Trains with Lightning, under its own DDP or under Lightship, for a driver that times steps."""

from collections.abc import Callable
from typing import Any

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightship.lightning import LightshipStrategy


class Module(L.LightningModule):
    def __init__(self, model: nn.Module, on_step: Callable[[], object]) -> None:
        super().__init__()
        self.model = model
        self._on_step = on_step

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss: torch.Tensor = self.model(**batch).loss
        self.log("loss", loss)
        return loss

    def optimizer_step(self, *arguments: Any, **keywords: Any) -> None:
        super().optimizer_step(*arguments, **keywords)
        self._on_step()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def train(
    lightship: bool,
    steps: int,
    make_model: Callable[[], nn.Module],
    dataset: Dataset[Any],
    batch_size: int,
    replicas: int,
    on_step: Callable[[], object],
) -> None:
    """Each process computes one batch in a step. For DDP it needs torchrun's variables."""
    trainer = L.Trainer(
        strategy=LightshipStrategy() if lightship else "ddp",
        accelerator="cpu",
        devices=1 if lightship else replicas,
        accumulate_grad_batches=replicas if lightship else 1,
        max_steps=steps,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Module(make_model(), on_step), DataLoader(dataset, batch_size, shuffle=True))
