"""What an Accelerator of either adapter may be set up with, and how it must wrap a model."""

import os
from collections.abc import Iterable

from accelerate import Accelerator, DistributedType

from lightship._errors import UsageError

DEEPSPEED = "DeepSpeed", "its engine reduces and applies the gradients itself; use FSDP2"
_MEGATRON = "Megatron-LM", "its engine reduces and applies the gradients itself; use FSDP2"


def refuse(settings: Iterable[tuple[object, str, str]]) -> None:
    """Each has whether it is in use, its name, and the cause with the remedy."""
    for used, name, why in settings:
        if used:
            raise UsageError(f"Lightship cannot train with {name}: {why}")


def refuse_engines(deepspeed: object, megatron: object = None) -> None:
    """Called before the Accelerator is made, which would ask for the engine to be installed."""

    def chosen(engine: str) -> bool:
        return os.environ.get(f"ACCELERATE_USE_{engine}", "").lower() == "true"

    refuse(
        [
            (deepspeed or chosen("DEEPSPEED"), *DEEPSPEED),
            (megatron or chosen("MEGATRON_LM"), *_MEGATRON),
        ]
    )


def check(accelerator: Accelerator) -> None:
    kind, config = accelerator.distributed_type, accelerator.parallelism_config
    refuse(
        [
            (kind == DistributedType.DEEPSPEED, *DEEPSPEED),
            (kind == DistributedType.XLA, "XLA", "it reduces only on CPUs and CUDA GPUs"),
            (
                kind == DistributedType.FSDP and not accelerator.is_fsdp2,
                "FSDP1",
                "its flat parameters cannot be healed; set the FSDP version to 2",
            ),
            (
                config and (config.tp_enabled or config.cp_enabled or config.sp_enabled),
                "tensor, context or sequence parallelism under this adapter",
                "use FSDP2 alone, or write the loop with lightship.torch.Replica",
            ),
            (
                accelerator.dispatch_batches and accelerator.num_processes > 1,
                "dispatch_batches",
                "each rank reads its own batches; leave it unset",
            ),
        ]
    )


def is_alone(accelerator: Accelerator) -> bool:
    """Whether the model should stay plain. Under a launcher it would get a DDP of one rank."""
    return bool(accelerator.num_processes == 1 and not accelerator.is_fsdp2)
