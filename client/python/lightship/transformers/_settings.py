"""The training arguments that cannot be honoured."""

from typing import Any

from lightship.accelerate._settings import refuse, refuse_engines


def check(args: Any) -> None:
    refuse_engines(args.deepspeed)
    optimizer = str(getattr(args.optim, "value", args.optim))
    refuse(
        [
            (
                args.auto_find_batch_size,
                "auto_find_batch_size",
                "replicas could each find another; set per_device_train_batch_size",
            ),
            (
                "lomo" in optimizer or "layerwise" in optimizer,
                f"optim={optimizer}",
                "it updates during the backward pass, before the reduction; choose another",
            ),
            (
                args.enable_jit_checkpoint,
                "enable_jit_checkpoint",
                "SIGTERM drains the replica and saves already; leave it out",
            ),
            (
                args.n_gpu > 1,
                "DataParallel",
                "start one process for each GPU, as `lightship run --replicas N` does",
            ),
            (
                getattr(args, "steps_per_generation", None),
                "steps_per_generation",
                "a trainer that generates its own batches keeps them in one replica; write the "
                "loop with lightship.torch.Replica",
            ),
        ]
    )
