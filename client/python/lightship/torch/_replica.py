"""Synchronous data-parallel training of a model that may itself be parallel."""

import math
from collections.abc import Iterable, Mapping

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightship import _options
from lightship._gradients import clip_global_norm
from lightship._typing import Unpack
from lightship.torch import _pieces
from lightship.torch._averaging import ACCUMULATES, GradientAveraging
from lightship.torch._buffers import Buffers
from lightship.torch._checkpoints import Checkpoints
from lightship.torch._layout import DataParallel, Layout
from lightship.torch._model import Model, listed
from lightship.torch._model_manager import ModelManager, with_default
from lightship.torch._weights import WEIGHTED


class Replica(ModelManager):
    """Trains a model in step with the job's other replicas. It is a Manager, with all its names.

        replica = Replica(model, optimizer, state={"scheduler": scheduler})
        loader = Loader(replica, dataset, batch_size=32)
        for step in replica.steps(1000):
            optimizer.zero_grad()
            for inputs, targets in loader:
                loss_fn(model(inputs), targets).backward()
            if replica.commit():
                optimizer.step()
                scheduler.step()

    Change the model, the optimizers and `state` only after a true `commit`. A step may have any
    number of batches, none included. All ranks of a replica make the same calls.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module],
        optimizer: Optimizer | Iterable[Optimizer],
        *,
        state: Mapping[str, object] | None = None,
        scaler: GradScaler | None = None,
        data_parallel: DataParallel = None,
        seed: int | None = None,
        checkpoints: Checkpoints | None = None,
        op: str = "avg",
        predivide: float = 1.0,
        bucket_bytes: int = 25 << 20,
        wire: str = "widen",
        sync_buffers: bool = False,
        **options: Unpack[_options.Options],
    ) -> None:
        """Blocks until a lighthouse has accepted this rank. `heal` defaults to "overlapped".

        `state` names whatever else an update changes: tensors, modules, and objects with
        state_dict() and load_state_dict(). Call the `scaler`'s step and update after a true commit.
        `seed` seeds torch for each batch by its index, and for each update by its step.
        `checkpoints` saves to disk and resumes. With `sync_buffers`, every commit gives all
        replicas the primary's buffers.

        `data_parallel` has the ranks of this replica that read different samples. By default they
        are those of fully_shard or DistributedDataParallel.

        `op` is "avg" or "sum". `predivide` divides before the sum and multiplies after it.
        Gradients of one dtype share a collective up to `bucket_bytes`. `wire` is "widen" (16-bit
        gradients travel as float32), "native", "compress" (float32 travels as bfloat16), or for
        slow links "int8" or "int4".
        """
        modules = Model(model)
        optimizers = listed("the optimizer", optimizer, Optimizer)
        buffers = Buffers(modules)
        pieces = [_pieces.of_model("model", modules, buffers), *_pieces.of_user_state(state or {})]
        for index, each in enumerate(optimizers):
            pieces.append({f"optimizer{index or ''}": _pieces.of_optimizer(each, modules)})
        if scaler is not None:
            pieces += _pieces.of_user_state({"scaler": scaler})
        self.__averaging = GradientAveraging(
            modules,
            buffers,
            optimizers,
            scaler,
            state or {},
            op=op,
            bucket_bytes=bucket_bytes,
            sync_buffers=bool(sync_buffers),
            checkpointed=checkpoints is not None,
        )
        super().__init__(
            Layout(modules, data_parallel),
            self.__averaging,
            pieces,
            seed=seed,
            checkpoints=checkpoints,
            reduction={
                "op": op,
                "predivide": predivide,
                "bucket_bytes": bucket_bytes,
                "wire": wire,
            },
            options=with_default(options, "heal", "overlapped"),
        )
        for each in optimizers if seed is not None else ():
            self._undo += [hook.remove for hook in self.__lightship_steps__().seed_steps_of(each)]

    def start_step(self, until: int | None = None) -> bool:
        """As Manager's. End the step with `commit`, and not with `should_commit`."""
        return super().start_step(until)

    @property
    def metrics(self) -> dict[str, float]:
        """As Manager's."""
        internal = ACCUMULATES, WEIGHTED
        return {name: value for name, value in super().metrics.items() if name not in internal}

    def add_weight(self, weight: object) -> None:
        """Adds to this rank's weight, such as its count of tokens, for a loss that is a sum.

        The result is then the sum of all ranks' gradients over the sum of all ranks' weights.
        Tensor-parallel ranks give the weight of the loss that they share, and it counts once. In a
        pipeline it counts once too, whether every stage gives it or only the last.
        """
        self.__averaging.weights.add(_options.number("weight", weight))

    def commit(self) -> bool:
        """Reduces the gradients and votes. If a peer fails it reduces again by itself.

        True: each `.grad` holds the result, or None if no replica produced one. Apply the update.
        False: the gradients are gone. Apply nothing; the next step lists the batches still missing.
        """
        return self.__lightship_steps__().commit()

    def grad_norm(self, norm_type: float | str = 2.0) -> float:
        """After a true `commit`: the norm of all the gradients, the same number on every rank.

        `norm_type` is positive, or "inf". With a scaler, the gradients are unscaled first.
        """
        return self.clip_grad_norm_(math.inf, norm_type)

    def clip_grad_norm_(self, max_norm: float, norm_type: float | str = 2.0) -> float:
        """Scales the gradients so that `grad_norm` is at most `max_norm`. Returns it as it was.

        If it is not finite, the gradients are left alone.
        """
        counted, copies = self.__averaging.gradients_for_norm()
        return clip_global_norm(
            counted,
            max_norm,
            _options.number("norm_type", norm_type),
            [self.replica_group.__lightship_group__()] if self.ranks_per_replica > 1 else [],
            uncounted=copies,
        )
