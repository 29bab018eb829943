"""Fits a curve with Accelerate's usual loop. The import, `epochs` and `global_step` are new.

lightship run --replicas 3 --kill-every 10s -- python examples/pytorch/accelerate_loop.py
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightship.accelerate import Accelerator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--output", default="curve")
    arguments = parser.parse_args()

    accelerator = Accelerator(gradient_accumulation_steps=6)  # The replicas share these batches.
    torch.manual_seed(0)
    points = torch.randn(4096, 4)
    heights = points.sum(1, keepdim=True).sin()
    training = DataLoader(TensorDataset(points[512:], heights[512:]), 16, shuffle=True)
    validation = DataLoader(TensorDataset(points[:512], heights[:512]), 128)
    model = nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    model, optimizer, training, validation, scheduler = accelerator.prepare(
        model, optimizer, training, validation, scheduler
    )

    for epoch in accelerator.epochs(arguments.epochs):
        for inputs, targets in training:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        with torch.no_grad():
            errors = [accelerator.gather_for_metrics(model(x) - y) for x, y in validation]
        loss = torch.cat(errors).square().mean()
        accelerator.print(f"epoch {epoch}, step {accelerator.global_step}: loss {loss:.4f}")
    accelerator.save_model(model, arguments.output)


if __name__ == "__main__":
    main()
