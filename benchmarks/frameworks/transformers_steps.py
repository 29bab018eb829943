"""Steps under Transformers' Trainer, or under Lightship's."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from lightship.transformers import Trainer


def train(
    lightship: bool,
    steps: int,
    make_model: Callable[[], torch.nn.Module],
    dataset: Any,
    batch_size: int,
    replicas: int,
    on_step: Callable[[], None],
) -> None:
    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            on_step()

    arguments = transformers.TrainingArguments(
        max_steps=steps,
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=replicas if lightship else 1,
        ddp_find_unused_parameters=False,  # As its users set it for speed.
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    kind: Any = Trainer if lightship else transformers.Trainer
    kind(make_model(), arguments, train_dataset=dataset, callbacks=[Timer()]).train()
