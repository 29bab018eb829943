"""Takes a Trainer through the job's steps, with the calls that its own loop would make."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR
from transformers.trainer_callback import ExportableState

from lightship.torch._epochs import Batch
from lightship.torch._run import Run

# The Trainer's own numbers for its logs, besides the tensor `_tr_loss`.
_COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
)
_ITEMS, _FLOS, _TOKENS = "lightship_items", "lightship_flos", "lightship_tokens"


class Loop:
    """Keeps the Trainer's counters alike on all replicas, through the votes and the heals."""

    def __init__(self, trainer: Any, run: Run, model: Any, ignored_keys: list[str] | None) -> None:
        """`model` is the wrapped one. `ignored_keys` are outputs that an evaluation leaves out."""
        self._trainer = trainer
        self._run = run
        self._model = model
        self._ignored_keys = ignored_keys
        # A batch's weight is its share of the last step's tokens, so gradients have the usual size.
        # The first guess only has to keep float16 in range.
        self._typical_items = 256.0 * trainer.args.train_batch_size * run.size
        self.start_time = time.time()
        state = trainer.state
        trainer._tr_loss = torch.tensor(0.0, device=trainer.args.device)
        trainer._total_loss_scalar = 0.0
        trainer._globalstep_last_logged = trainer._initial_global_step = state.global_step
        trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
        trainer.current_gradient_accumulation_steps = 1  # The reduction does the dividing.
        # The logs have each replica's own timings, so they are not audited.
        run.replica.register_state("trainer", save=self._save, load=self._load, replicated=False)

    def train(self, announce: Callable[[], None]) -> None:
        """`announce` tells the callbacks that training begins."""
        trainer, run, progress = self._trainer, self._run, self._run.progress
        first_step, epoch, step = progress.step, -1, -1
        self._model.zero_grad()
        self._stop_at_last_step()
        # Only a step that has begun tells which replica is the primary.
        begun = run.begin()
        with run.excused():
            announce()
            if trainer.args.eval_on_start and run.whole and progress.step == first_step:
                trainer._evaluate(None, self._ignored_keys, skip_scheduler=True)
        while begun:
            self._stop_at_last_step()
            if run.whole and not run.stopping:
                if progress.epoch != epoch:
                    self._call("on_epoch_begin")
                if progress.step != step:
                    self._call("on_step_begin")
                epoch, step = progress.epoch, progress.step
            run.replica.add_weight(0)  # Or a batch that is beyond the epoch's end would count.
            for batch in run.batches():
                self._compute(batch)
            if run.commit():
                norm, rate = self._update()
                self._count()
                # The end of a heal brings all that the rest would change.
                if run.whole:
                    self._report(norm, rate)
                self._stop_at_last_step()
                trainer.optimizer.train()  # A schedule-free one has other weights for evaluation.
            begun = run.begin()

    def _stop_at_last_step(self) -> None:
        if self._run.progress.step >= self._trainer.state.max_steps:
            self._run.stop()

    def _compute(self, batch: Batch) -> None:
        """Adds the gradient of the batch's mean loss, times its weight in the step."""
        trainer, run, replica = self._trainer, self._run, self._run.replica
        items = trainer._get_num_items_in_batch([batch.data], trainer.args.device)
        # Whether the stock loop would add the batches' losses up, and not take their mean.
        summed = trainer.loss_is_scaled_for_ga
        if summed is None:
            summed = items is not None or trainer.compute_loss_func is not None
        factor = weight = 1.0
        if summed and items is not None:
            replica.record(_ITEMS, items, "sum")
            factor = weight = float(items) / self._typical_items
            items = items if weight else items + 1  # The mean of no tokens is not a number.
        elif summed:
            weight = 1 / min(run.size, (run.epoch_length or math.inf) - run.progress.batch)
        self._record_size(batch.data)

        accelerator = trainer.accelerator
        backward, accelerator.sync_gradients = accelerator.backward, batch.last
        reduces = batch.last or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
        with (
            replaced(accelerator, "backward", lambda loss, **more: backward(loss * factor, **more)),
            contextlib.nullcontext() if reduces else accelerator.no_sync(self._model),
        ):
            loss = float(trainer.training_step(self._model, batch.data, items))
        replica.add_weight(weight)
        if weight and (math.isfinite(loss) or not trainer.args.logging_nan_inf_filter):
            replica.record("loss", loss * factor / weight, weight=weight)
        if not batch.last:
            self._call("on_substep_end")

    def _record_size(self, inputs: Any) -> None:
        trainer, replica = self._trainer, self._run.replica
        replica.record(_FLOS, trainer.floating_point_ops(inputs), "sum")
        with replaced(trainer.state, "num_input_tokens_seen", 0):
            trainer._track_num_input_tokens(inputs)  # It adds those of all the replica's ranks.
            if replica.rank == 0:
                replica.record(_TOKENS, trainer.state.num_input_tokens_seen, "sum")

    def _update(self) -> tuple[Any, float]:
        """Returns the norm of the gradients and the learning rate."""
        trainer, model = self._trainer, self._model
        trainer.accelerator.sync_gradients = True
        norm = trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None
        norm = trainer._get_grad_norm(model, grad_norm=norm)
        self._call("on_pre_optimizer_step")
        trainer.optimizer.step()
        self._call("on_optimizer_step")
        rate = trainer._get_learning_rate()
        by_metric = isinstance(trainer.lr_scheduler, ReduceLROnPlateau | GreedyLR)
        if not (by_metric or trainer.accelerator.optimizer_step_was_skipped):
            trainer.lr_scheduler.step()
        model.zero_grad()
        return norm, rate

    def _count(self) -> None:
        trainer, run, state = self._trainer, self._run, self._trainer.state
        progress, metrics = run.progress, run.replica.metrics
        # A step with no finite loss counts as the mean of those since the last log.
        unlogged = state.global_step - trainer._globalstep_last_logged
        trainer._tr_loss += metrics.get("loss", trainer._tr_loss / max(1, unlogged))
        self._typical_items = metrics.get(_ITEMS) or self._typical_items
        state.total_flos += metrics.get(_FLOS, 0)
        state.num_input_tokens_seen += round(metrics.get(_TOKENS, 0))
        state.global_step = progress.step
        length = run.epoch_length or state.max_steps * run.size
        state.epoch = progress.epoch + progress.batch / length

    def _report(self, norm: Any, rate: float) -> None:
        """Logs, evaluates, saves and stops, as the callbacks ask."""
        trainer, run, progress = self._trainer, self._run, self._run.progress

        def after(event: str) -> None:
            self._call(event)
            trainer._maybe_log_save_evaluate(
                trainer._tr_loss,
                norm,
                self._model,
                None,
                progress.epoch,
                self._ignored_keys,
                self.start_time,
                learning_rate=rate,
            )

        after("on_step_end")
        if trainer.control.should_epoch_stop:
            run.end_epoch()
        if progress.epoch_ended or trainer.control.should_training_stop:
            after("on_epoch_end")
            # A stream's passes need not end with steps, so the count of steps alone ends it.
            last = run.epoch_length and progress.epoch + 1 >= trainer.state.num_train_epochs
            if last or trainer.control.should_training_stop:
                run.stop()

    def _call(self, event: str) -> None:
        trainer = self._trainer
        handle = getattr(trainer.callback_handler, event)
        trainer.control = handle(trainer.args, trainer.state, trainer.control)

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]

    def _save(self) -> dict[str, Any]:
        trainer = self._trainer
        state = {k: v for k, v in vars(trainer.state).items() if not k.endswith("process_zero")}
        return {
            "state": json.dumps(state, default=str),
            "callbacks": [cb.state().get("attributes", {}) for cb in self._stateful_callbacks()],
            "counters": {name: getattr(trainer, name) for name in _COUNTERS},
            "loss": trainer._tr_loss.item(),
            "items": self._typical_items,
        }

    def _load(self, saved: Mapping[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(json.loads(saved["state"]))
        for callback, values in zip(self._stateful_callbacks(), saved["callbacks"], strict=True):
            vars(callback).update(values)
        vars(trainer).update(saved["counters"])
        trainer._tr_loss.fill_(saved["loss"])
        self._typical_items = saved["items"]


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives an attribute another value inside the block."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
