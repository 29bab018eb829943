"""Replica's algorithm: every step averages the gradients, and the caller applies them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from lightship._errors import UsageError
from lightship._gradients import GradientSync
from lightship._manager import Manager
from lightship.torch import _private
from lightship.torch._model import Model
from lightship.torch._position import Position
from lightship.torch._reducer import Reducer
from lightship.torch._training_state import TrainingState


class GradientAveraging:
    """An `Algorithm`. It also refuses an optimizer's or a scheduler's step without a commit."""

    def __init__(
        self,
        model: Model,
        optimizers: Sequence[Optimizer],
        scaler: GradScaler | None,
        schedulers: Mapping[str, LRScheduler],
    ) -> None:
        self._model = model
        self._optimizers = optimizers
        self._scaler = scaler
        self._schedulers = schedulers
        self._schedule_at_refusal: dict[str, int] = {}
        self._hooks: list[RemovableHandle] = []
        self._committed = False
        self._unsettled = False  # A step has begun, and none has been committed since.

    def attach(self, sync: GradientSync, manager: Manager, state: TrainingState) -> None:
        self._sync = sync
        self._reducer = Reducer(self._model, sync, manager.report_error)
        self._hooks = [each.register_step_pre_hook(self._guard_step) for each in self._optimizers]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._reducer.close()

    def prepare(self, position: Position) -> None:
        self._check_schedules()
        if self._unsettled and not position.in_step:
            self._model.forget_pass()
        self._committed = False

    def begin(self) -> None:
        repeated, self._unsettled = self._unsettled, True
        self._reducer.begin(repeated=repeated)

    def batches(self, share: list[int]) -> list[int]:
        """GradientSync leaves out the batches whose gradients it kept from a refused attempt."""
        return self._sync.batches()

    def expect_more(self, more: bool) -> None:
        self._reducer.more_to_come = more

    def commit(self, position: Position) -> bool:
        self._check_parameters(position.ranks_per_replica)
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

    def apply(self, position: Position) -> None:
        """The caller applies the update."""

    def roll_back(self, position: Position) -> None:
        """Nothing is kept to go back to."""

    def end(self, position: Position) -> None:
        """The model is the job's already."""

    def gradients_for_norm(self) -> list[torch.Tensor]:
        """Unscales the committed gradients and returns them. Raises if there was no commit."""
        self._require_commit("a norm of the gradients was asked for")
        self._unscale()
        return [p.grad for p in self._model.parameters.values() if p.grad is not None]

    def _unscale(self) -> None:
        if self._scaler is None or not self._scaler.is_enabled():
            return
        for optimizer in self._optimizers:
            if not _private.is_unscaled(self._scaler, optimizer):
                self._scaler.unscale_(optimizer)

    def _guard_step(self, *_: Any) -> None:
        self._require_commit("optimizer.step() was called")

    def _require_commit(self, what: str) -> None:
        if not self._committed:
            raise UsageError(f"{what} without a commit; put it under `if replica.commit():`")

    def _check_parameters(self, ranks: int) -> None:
        """Checks again, since a step may unfreeze a parameter or give an optimizer a new one."""
        self._model.check_spans(ranks)
        for optimizer in self._optimizers:
            self._model.groups_of(optimizer)

    def _check_schedules(self) -> None:
        before, self._schedule_at_refusal = self._schedule_at_refusal, {}
        for name, last_epoch in before.items():
            if self._schedulers[name].last_epoch != last_epoch:
                raise UsageError(
                    f"state {name!r} was stepped after a refusal, which moves the schedule without "
                    "an update; put its step() under `if replica.commit():`"
                )
