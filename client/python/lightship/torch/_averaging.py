"""Replica's algorithm: every step averages the gradients, and the caller applies them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightship._errors import StateError, UsageError
from lightship._gradients import GradientSync
from lightship._manager import Manager
from lightship.torch import _private
from lightship.torch._accumulation import Accumulation, Habit
from lightship.torch._agreement import check_copies
from lightship.torch._bucket_order import BucketOrder
from lightship.torch._buffers import Buffers
from lightship.torch._microbatches import MicrobatchScaling
from lightship.torch._mistakes import Mistakes
from lightship.torch._model import Model
from lightship.torch._pieces import Piece
from lightship.torch._position import Position
from lightship.torch._reducer import Reducer
from lightship.torch._shards import settle_gradient
from lightship.torch._training_state import TrainingState
from lightship.torch._weights import Weights

# The metric by which replicas with batches tell those without that gradients add up over commits.
ACCUMULATES = "lightship_accumulates"


class GradientAveraging:
    """An `Algorithm`. It leads the parts that reduce, accumulate and check through each step."""

    batches_per_index = 1

    def __init__(
        self,
        model: Model,
        buffers: Buffers,
        optimizers: Sequence[Optimizer],
        scaler: GradScaler | None,
        state: Mapping[str, object],
        *,
        op: str,
        bucket_bytes: int,
        sync_buffers: bool,
        checkpointed: bool,
    ) -> None:
        self._model = model
        self._buffers = buffers
        self._optimizers = optimizers
        self._scaler = scaler
        self._state = state
        self._op = op
        self._sync_buffers = sync_buffers
        self._checkpointed = checkpointed
        self._order = BucketOrder(bucket_bytes)
        self._accumulation = Accumulation(model)
        # For a last checkpoint: a step, and the buffers from before any forward pass of it.
        self._buffers_at: tuple[int, Mapping[str, Any]] = (-1, {})
        self._unsettled = False  # A step has begun, and none has been committed since.
        self._own_data = True  # The loop has never asked for its batches.
        self._idle = False  # When it last asked, there were none.

    def attach(self, sync: GradientSync, manager: Manager, state: TrainingState) -> None:
        self._sync = sync
        self._manager = manager
        self._pieces = state.pieces
        self._session = manager.__lightship_session__()
        self._layout = layout = state.layout
        if layout.pipelined and self._scaler is not None and self._scaler.is_enabled():
            raise UsageError(
                "a GradScaler cannot be used in a pipeline, since each stage would skip steps and "
                "change its scale on its own; train in bfloat16, which needs none"
            )
        self.weights = Weights(layout, sync, manager, op=self._op)
        self._mistakes = Mistakes(manager, layout, self._optimizers, self._state)
        self._reducer = Reducer(self._model, sync, manager.report_error, self._order, self)
        accumulation = self._accumulation
        self._scaling = (
            MicrobatchScaling(self._model, accumulation.note_write) if layout.pipelined else None
        )
        gradients = Piece(lambda: accumulation.save(**self._parameter_sets()), accumulation.load)
        state.add_optional("gradients", gradients, healed=True)
        state.add_optional("order", Piece(self._order.save, self._reducer.reorder), healed=True)

    def close(self) -> None:
        self._mistakes.close()
        self._reducer.close()
        if self._scaling is not None:
            self._scaling.close()

    def prepare(self, position: Position) -> None:
        self._mistakes.prepare()
        if position.in_step:
            return
        self._keep_scaling()
        self._model.refresh_unless_sharded()
        _private.separate_last_rates(self._state.values())
        if self._unsettled:
            self._accumulation.end_pass(idle=True)
            self._model.forget_pass()

    def begin(self) -> None:
        repeated, self._unsettled = self._unsettled, True
        if self._checkpointed and self._buffers_at[0] != (step := self._manager.step):
            if self._buffers_at[0] < 0:
                self._mistakes.look_for_schedule(self._pieces)
            self._buffers_at = step, {}  # The old copy goes before the new one is made.
            self._buffers_at = step, self._buffers.copy()
        self._accumulation.begin(**self._parameter_sets())
        self._mistakes.begin()
        self.weights.begin()
        self._reducer.begin(repeated=repeated)

    def batches(self, share: list[int]) -> list[int]:
        """GradientSync leaves out the batches whose gradients it kept from a refused attempt."""
        self._own_data = False
        batches = self._sync.batches()
        self._idle = not batches
        return batches

    def expect_more(self, more: bool) -> None:
        self._reducer.more_to_come = more

    def before_gradient(self, name: str) -> None:
        self._accumulation.before_gradient(name)

    def on_gradient(self, name: str, gradient: torch.Tensor) -> None:
        self._accumulation.on_gradient(name, gradient)
        self._mistakes.on_gradient()

    def on_edit(self, name: str) -> None:
        if id(self._model.parameters[name]) not in self._model.ddp_groups:
            self._mistakes.on_edit(name)

    def commit(self, position: Position) -> bool:
        if position.in_step:
            idle = self._idle or not self._manager.contributing
            self._keep_scaling()
            for parameter in self._model.parameters.values():
                settle_gradient(parameter)
            for name in self._accumulation.end_pass(idle=idle):
                self.on_edit(name)
            if self._accumulation.rewritten:
                self._mistakes.on_rewrite(self._accumulation.rewritten)
            habit = self._accumulation.habit
            self._mistakes.before_commit(never_zeroes=habit is Habit.ALL, own_data=self._own_data)
            check_copies(self._layout, self._manager)
            self.weights.before_commit(idle=idle)
            if habit:
                self._manager.record(ACCUMULATES, habit, "max")
        try:
            committed = self._reducer.commit()
        except StateError as error:
            if not self._mistakes.suspicion:
                raise
            raise StateError(f"{error}. The likely cause: {self._mistakes.suspicion}") from None
        self._mistakes.after_commit(committed)
        if not committed:
            self._model.clear_gradients()
        return committed

    def apply(self, position: Position) -> None:
        """Makes all ready for the update, which is the caller's."""
        self._unsettled = False
        habit = self._session.native.metrics().get(ACCUMULATES, Habit.NONE)
        self.weights.after_commit()
        self._accumulation.add_back(Habit(int(habit)))
        self._model.reshard()
        if self._sync_buffers:
            self._buffers.broadcast(self._manager.process_group)
        if self._scaler is not None:
            # A scaler starts on its first scale(), which a replica with no batches has not called.
            device = next(iter(self._model.parameters.values())).device
            self._scaler.scale(torch.zeros((), device=device))

    def roll_back(self, position: Position) -> None:
        step, buffers = self._buffers_at
        if self._unsettled and buffers and step == position.step:
            self._buffers.restore(buffers)

    def end(self, position: Position) -> None:
        """The model is the job's already."""

    def _keep_scaling(self) -> None:
        if self._scaling is not None:
            self._scaling.keep()

    def _parameter_sets(self) -> dict[str, dict[str, None]]:
        """The optimizers' parameters, and those of them that have not been stepped on."""
        held: dict[str, None] = {}
        unapplied: dict[str, None] = {}
        for optimizer in self._optimizers:
            names = dict.fromkeys(self._model.names_in(optimizer))
            held |= names
            unapplied |= {} if self._mistakes.has_stepped(optimizer) else names
        return {"held": held, "unapplied": unapplied}

    def gradients_for_norm(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Unscales the committed gradients. Raises if there was no commit.

        Returns those that count on this rank, and those that count on one with a copy.
        """
        self._mistakes.require_commit("a norm of the gradients was asked for")
        if self._scaler is not None and self._scaler.is_enabled():
            for optimizer in self._optimizers:
                if not _private.is_unscaled(self._scaler, optimizer):
                    self._scaler.unscale_(optimizer)
        counted: list[torch.Tensor] = []
        copies: list[torch.Tensor] = []
        for name, parameter in self._model.parameters.items():
            if parameter.grad is not None:
                (counted if self._layout.counts(name) else copies).append(parameter.grad)
        return counted, copies
