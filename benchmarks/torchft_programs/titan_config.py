"""torchtitan's own debug configuration for torchft, cut down to a size that two cores can train."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.experiments.torchft.llama3.config_registry import llama3_torchft_debugmodel
from torchtitan.models.llama3 import _build_llama3_layers

from torchft_programs.observer import ENDLESS, folder
from torchft_programs.records import REPLICAS

TOKENS, WIDTH, HEADS = 64, 32, 2


class Counting(BaseDataLoader):  # type: ignore[misc]
    """Sequences that count up from a random token, in place of a text that must be downloaded."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        pass

    def __init__(self, *, dp_rank: int, seq_len: int, local_batch_size: int, **_: object) -> None:
        self._rank, self._length, self._size = dp_rank, seq_len, local_batch_size
        self._batches = 0

    def __iter__(self) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
        positions = torch.arange(self._length).expand(self._size, -1)
        while True:
            self._batches += 1
            generator = torch.Generator().manual_seed(self._rank << 24 | self._batches)
            text = torch.randint(TOKENS, (self._size, 1), generator=generator) + positions
            yield {"input": text % TOKENS, "positions": positions}, (text + 1) % TOKENS

    def state_dict(self) -> dict[str, int]:
        return {"batches": self._batches}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._batches = state["batches"]


def _shrink(model: Any) -> None:
    """Longer steps vary by more than a kill costs."""
    model.vocab_size = model.tok_embeddings.num_embeddings = model.lm_head.out_features = TOKENS
    model.dim = model.tok_embeddings.embedding_dim = model.lm_head.in_features = WIDTH
    model.norm.normalized_shape = WIDTH
    model.layers = _build_llama3_layers(
        n_layers=1,
        dim=WIDTH,
        n_heads=HEADS,
        hidden_dim=2 * WIDTH,
        rope=model.layers[0].attention.rope,
        attn_backend="flex",
    )


def make_config(ranks: int) -> Any:
    config = llama3_torchft_debugmodel()
    config.dump_folder = str(folder())
    config.debug.seed = 0
    _shrink(config.model_spec.model)
    config.loss.global_vocab_size = TOKENS
    config.tokenizer, config.dataloader = None, Counting.Config()
    config.training.local_batch_size, config.training.seq_len = 2, 16
    config.training.steps = ENDLESS
    config.parallelism.data_parallel_shard_degree = ranks
    config.activation_checkpoint = None
    config.profiler.enable_profiling = False
    # A heal brings a stale learning rate, so replicas stay equal only if the rate is constant.
    config.lr_scheduler.warmup_steps, config.lr_scheduler.min_lr_factor = 0, 1.0
    # torchtitan heals only if checkpoints are on. A periodic one would pass for lost time.
    config.checkpoint.enable, config.checkpoint.interval = True, ENDLESS
    config.fault_tolerance.process_group = "gloo"
    config.fault_tolerance.semi_sync_method = None
    config.fault_tolerance.group_size = REPLICAS
    return config
