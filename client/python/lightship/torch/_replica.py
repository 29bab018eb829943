"""Synchronous data-parallel training of a plain or a fully_shard model."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightship import _options
from lightship._errors import UsageError
from lightship._gradients import clip_global_norm
from lightship.torch import _pieces
from lightship.torch._checkpoints import Checkpoints
from lightship.torch._member import Batches, Member, with_default
from lightship.torch._model import Model, listed
from lightship.torch._reducer import Reducer
from lightship.torch._shards import counted_here


class Replica(Member):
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
        seed: int | None = None,
        checkpoints: Checkpoints | None = None,
        op: str = "avg",
        predivide: float = 1.0,
        bucket_bytes: int = 25 << 20,
        wire: str = "widen",
        **options: Unpack[_options.Options],
    ) -> None:
        """Blocks until a lighthouse has accepted this rank. `heal` defaults to "overlapped".

        `state` names whatever else an update changes: tensors, modules, and objects with
        state_dict() and load_state_dict(). Call the `scaler`'s step and update after a true commit.
        `seed` seeds torch for each batch by its index. `checkpoints` saves to disk and resumes.

        `op` is "avg" or "sum". `predivide` divides before the sum and multiplies after it.
        Gradients of one dtype share a collective up to `bucket_bytes`. `wire` is "widen" (16-bit
        gradients travel as float32), "native", or "compress" (float32 travels as bfloat16).
        """
        modules = Model(model)
        self._optimizers = listed("the optimizer", optimizer, Optimizer)
        self._scaler = scaler
        pieces = [_pieces.of_model("model", modules), *_pieces.of_user_state(state or {})]
        for index, each in enumerate(self._optimizers):
            pieces.append({f"optimizer{index or ''}": _pieces.of_optimizer(each, modules)})
        if scaler is not None:
            pieces += _pieces.of_user_state({"scaler": scaler})
        self._schedulers = {n: s for n, s in (state or {}).items() if isinstance(s, LRScheduler)}
        self._schedule_at_refusal: dict[str, int] = {}
        self._committed = False
        self._unsettled = False  # A step has begun, and none has been committed since.
        super().__init__(
            modules,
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
        self._reducer = Reducer(modules, self._sync, self.report_error)
        self._undo.append(self._reducer.close)
        self._undo += [o.register_step_pre_hook(self._guard_step).remove for o in self._optimizers]

    def start_step(self, until: int | None = None) -> bool:
        """As Manager's. End the step with `commit`, and not with `should_commit`."""
        self._check_schedules()
        self._end_abandoned_step()
        repeated = self._unsettled
        if repeated and not self._session.attempt():
            self._model.forget_pass()
        self._committed = False
        if not super().start_step(until):
            return False
        self._unsettled = True
        self._reducer.begin(repeated=repeated)
        return True

    def add_weight(self, weight: object) -> None:
        """Adds to this rank's weight, such as its count of tokens, for a loss that is a sum.

        The result is then the sum of all ranks' gradients over the sum of all ranks' weights.
        """
        divisor = self._model.shard_divisor(self.ranks_per_replica)
        self._sync.add_weight(_options.number("weight", weight) / divisor)

    def commit(self) -> bool:
        """Reduces the gradients and votes. If a peer fails it reduces again by itself.

        True: each `.grad` holds the result, or None if no replica produced one. Apply the update.
        False: the gradients are gone. Apply nothing; the next step lists the batches still missing.
        """
        self._check_parameters()
        if not self._reducer.commit():
            self._model.clear_gradients()
            self._schedule_at_refusal = {n: s.last_epoch for n, s in self._schedulers.items()}
            return False
        self._committed, self._unsettled = True, False
        self._model.reshard()
        if self._scaler is not None:
            # A scaler starts on its first scale(), which a replica with no batches has not called.
            device = next(iter(self._model.parameters.values())).device
            self._scaler.scale(torch.zeros((), device=device))
        return True

    def grad_norm(self, norm_type: float | str = 2.0) -> float:
        """After a true `commit`: the norm of all the gradients, the same number on every rank.

        `norm_type` is positive, or "inf". With a scaler, the gradients are unscaled first.
        """
        return self.clip_grad_norm_(math.inf, norm_type)

    def clip_grad_norm_(self, max_norm: float, norm_type: float | str = 2.0) -> float:
        """Scales the gradients so that `grad_norm` is at most `max_norm`. Returns it as it was.

        If it is not finite, the gradients are left alone.
        """
        self._require_commit("a norm of the gradients was asked for")
        self._unscale()
        gradients = [p.grad for p in self._model.parameters.values() if p.grad is not None]
        return clip_global_norm(
            [gradient for gradient in gradients if counted_here(gradient)],
            max_norm,
            _options.number("norm_type", norm_type),
            [self.replica_group] if self.ranks_per_replica > 1 else [],
            uncounted=[gradient for gradient in gradients if not counted_here(gradient)],
        )

    def _batches(self) -> Batches:
        batches = Batches(self._sync.batches(), self)
        self._expect_more(len(batches) > 1)
        return batches

    def _expect_more(self, more: bool) -> None:
        self._reducer.more_to_come = more

    def _unscale(self) -> None:
        if self._scaler is None or not self._scaler.is_enabled():
            return
        for optimizer in self._optimizers:
            if self._scaler._per_optimizer_states[id(optimizer)]["stage"] is OptState.READY:
                self._scaler.unscale_(optimizer)

    def _guard_step(self, *_: Any) -> None:
        self._require_commit("optimizer.step() was called")

    def _require_commit(self, what: str) -> None:
        if not self._committed:
            raise UsageError(f"{what} without a commit; put it under `if replica.commit():`")

    def _check_parameters(self) -> None:
        """A step may have unfrozen a parameter, or given an optimizer a new one."""
        self._model.check_spans(self.ranks_per_replica)
        for optimizer in self._optimizers:
            self._model.groups_of(optimizer)

    def _check_schedules(self) -> None:
        before, self._schedule_at_refusal = self._schedule_at_refusal, {}
        for name, position in before.items():
            if self._schedulers[name].last_epoch != position:
                raise UsageError(
                    f"state {name!r} was stepped after a refusal, which moves the schedule without "
                    "an update; put its step() under `if replica.commit():`"
                )
