"""Steps under Accelerate's Accelerator, or under Lightship's."""

from collections.abc import Callable
from typing import Any

import accelerate
import torch
from torch.utils.data import DataLoader

from lightship.accelerate import Accelerator


def train(
    lightship: bool,
    steps: int,
    make_model: Callable[[], torch.nn.Module],
    dataset: Any,
    batch_size: int,
    replicas: int,
    on_step: Callable[[], None],
) -> None:
    """One pass over the dataset has that many steps."""
    kind = Accelerator if lightship else accelerate.Accelerator
    accelerator = kind(gradient_accumulation_steps=replicas if lightship else 1, cpu=True)
    model = make_model()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), DataLoader(dataset, batch_size, shuffle=True)
    )
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            on_step()
    accelerator.end_training()
