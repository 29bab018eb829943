"""Trains a small GPT-2 on the bytes of a text. Only the import of Trainer is Lightship's.

lightship run --replicas 3 --kill-every 20s -- python examples/pytorch/transformers_trainer.py
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments, set_seed

from lightship.transformers import Trainer

CONTEXT = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(argparse.__file__))
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--output", default="gpt2-bytes")
    arguments = parser.parse_args()

    runs = torch.tensor(list(arguments.text.read_bytes())).unfold(0, CONTEXT, CONTEXT)
    samples = [{"input_ids": run, "labels": run} for run in runs]
    set_seed(0)
    sizes = {"vocab_size": 256, "n_positions": CONTEXT, "n_embd": 64, "n_layer": 2, "n_head": 4}
    config = AutoConfig.for_model("gpt2", bos_token_id=0, eos_token_id=0, **sizes)
    models: Any = AutoModelForCausalLM
    settings = TrainingArguments(
        output_dir=arguments.output,
        max_steps=arguments.steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=6,  # The replicas share these batches.
        learning_rate=3e-3,
        logging_steps=10,
        eval_strategy="steps",
        eval_steps=100,
        save_steps=100,
        save_total_limit=2,
        disable_tqdm=True,
    )
    trainer = Trainer(
        models.from_config(config), settings, train_dataset=samples[32:], eval_dataset=samples[:32]
    )
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()


if __name__ == "__main__":
    main()
