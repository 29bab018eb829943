"""Trains a classifier of two spirals with Lightning, while replicas come and go.

lightship run --replicas 3 --kill-every 10s -- python examples/pytorch/lightning_classifier.py

Only the two lines that name LightshipStrategy differ from a script for one process.
"""

import argparse
import math

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightship.lightning import LightshipStrategy


def spirals(count: int) -> TensorDataset:
    labels, radii = torch.arange(count) % 2, torch.rand(count)
    angles = math.pi * (3 * radii + labels)
    points = 3 * radii[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
    return TensorDataset(points + 0.05 * torch.randn(count, 2), labels)


class Classifier(L.LightningModule):
    def __init__(self, width: int = 64, learning_rate: float = 0.02) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 2)
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        points, labels = batch
        loss = functional.cross_entropy(self.layers(points), labels)
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        points, labels = batch
        scores = self.layers(points)
        self.log("val_loss", functional.cross_entropy(scores, labels), prog_bar=True)
        self.log("val_accuracy", (scores.argmax(1) == labels).double().mean())

    def configure_optimizers(self) -> OptimizerLRScheduler:
        rate, steps = self.hparams["learning_rate"], int(self.trainer.estimated_stepping_batches)
        optimizer = torch.optim.AdamW(self.parameters(), lr=rate)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--samples", type=int, default=10_000)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--output", default="spirals", help="for the logs and the checkpoints")
    arguments = parser.parse_args()

    L.seed_everything(0)
    training = DataLoader(spirals(arguments.samples), batch_size=16, shuffle=True)
    validation = DataLoader(spirals(512), batch_size=256)
    best = ModelCheckpoint(f"{arguments.output}/checkpoints", monitor="val_loss", save_last=True)
    trainer = L.Trainer(
        strategy=LightshipStrategy(),
        devices=1,
        precision=arguments.precision,
        accumulate_grad_batches=6,
        gradient_clip_val=1.0,
        max_epochs=arguments.epochs,
        callbacks=[best],
        logger=CSVLogger(arguments.output),
        log_every_n_steps=5,
    )
    trainer.fit(Classifier(), training, validation, ckpt_path="last")
    if trainer.is_global_zero:
        print(f"accuracy {trainer.callback_metrics['val_accuracy']:.3f} in {best.best_model_path}")


if __name__ == "__main__":
    main()
