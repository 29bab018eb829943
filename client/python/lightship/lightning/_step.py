"""One step of automatic optimization: this replica's batches, and then the update."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.trainer import call
from torch.utils.data import DataLoader
from torchmetrics import Metric

from lightship.lightning import _refusals
from lightship.lightning._counters import Counters
from lightship.lightning._metrics import DECISIVE, SharedResults, agree_on
from lightship.lightning._patches import Patches
from lightship.torch._run import Run

_LOSS = "loss"
_END = "on_train_batch_end"
# These do not look at the batch or at its outputs, and log nothing.
_BLIND = {
    getattr(kind, _END)
    for kind in (
        Callback,
        LightningModule,
        callbacks.ModelCheckpoint,
        callbacks.RichProgressBar,
        callbacks.TQDMProgressBar,
        callbacks.Timer,
        callbacks.WeightAveraging,
    )
}


class Step:
    """Calls Lightning's hooks around the batches and the update.

    In one process the update comes inside the last batch, whose `on_train_batch_end` is where
    callbacks save and average. So here each replica ends its own last batch after the update, and
    one that had none ends the last that it has seen once more.
    """

    def __init__(
        self,
        trainer: Trainer,
        run: Run,
        loader: DataLoader[Any],
        counters: Counters,
        results: SharedResults,
        patches: Patches,
    ) -> None:
        self._trainer = trainer
        self._run = run
        self._loader = loader
        self._counters = counters
        self._results = results
        self._loop = trainer.fit_loop.epoch_loop
        self._optimization = self._loop.automatic_optimization
        self._connector = trainer._logger_connector
        hooked = (trainer.lightning_module, *trainer.callbacks)  # type: ignore[attr-defined]
        hooks = {getattr(getattr(each, _END), "__func__", None) for each in hooked}
        # The script has an on_train_batch_end of its own, which may log or ask for a stop.
        self.has_own_end = not hooks <= _BLIND
        self._may_collect = self.has_own_end or _may_collect(trainer.lightning_module, hooked)
        self._fed_in: int | None = None  # The last epoch in which training_step was called.
        self._latest: tuple[Any, Any] | None = None  # A batch's outputs, and that batch.
        patches.method(self._loop, "_should_accumulate", lambda: run.in_step)

    def compute(self) -> None:
        """Runs the forward and backward passes of what is left of this replica's share."""
        batches = self._loop.batch_progress
        self._results.in_batch = True
        for data, number, last_here in self._run.batches():
            self._counters.before_batch(number)
            batches.increment_ready()
            outputs, batch = self._latest = self._train_on(data, number)
            batches.increment_processed()
            if not last_here:
                call._call_callback_hooks(
                    self._trainer, _END, outputs, batch, number, monitoring_callbacks=False
                )
                call._call_lightning_module_hook(self._trainer, _END, outputs, batch, number)
            self._record(outputs, last=number == self._counters.last_batch)
        unfed = self._may_collect and self._fed_in != self._run.progress.epoch
        if unfed and self._run.whole and not self._run.stopping:
            self._rehearse()
        self._results.in_batch = False

    def update(self) -> None:
        """After a commit: clips, and steps the optimizer and the schedulers that need no metric."""
        votes, calls = self._run.replica.metrics, 0

        def closure() -> torch.Tensor | None:
            nonlocal calls
            if (calls := calls + 1) > 1:
                _refusals.refuse_second_closure()
            return torch.tensor(votes[_LOSS] / self._run.size) if _LOSS in votes else None

        self._counters.after_commit()
        self._connector._first_loop_iter = False
        self._results.receive(votes)
        self._optimization._optimizer_step(self._loop.batch_idx, closure)
        self._loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._run.progress.epoch_ended:
            self._loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)

    def end_last_batch(self) -> None:
        arguments = (*(self._latest or ({}, None)), self._loop.batch_idx)
        self._results.batch = arguments[1]
        call._call_callback_hooks(self._trainer, _END, *arguments)
        call._call_lightning_module_hook(self._trainer, _END, *arguments)
        if self.has_own_end:
            agree_on(self._run, self._results, on_step=True)
        else:
            self._latest = None
        self._connector.on_batch_end()
        self._loop.batch_progress.increment_completed()
        self._connector.update_train_step_metrics()

    def zero_gradients(self) -> None:
        optimizer = self._trainer.optimizers[0]
        self._optimization._on_before_zero_grad(optimizer)
        self._optimization._optimizer_zero_grad(self._loop.batch_idx, optimizer)

    def _train_on(self, data: Any, number: int, *, backward: bool = True) -> tuple[Any, Any]:
        trainer, self._fed_in = self._trainer, self._run.progress.epoch
        batch = trainer.precision_plugin.convert_input(data)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)
        # In an epoch's first batch Lightning would reset the results, which a heal has brought.
        self._connector._first_loop_iter = False
        self._connector.on_batch_start(batch)
        if batch is None:
            return {}, None
        call._call_callback_hooks(trainer, "on_train_batch_start", batch, number)
        if call._call_lightning_module_hook(trainer, "on_train_batch_start", batch, number) == -1:
            _refusals.refuse("a result of -1 from on_train_batch_start", "use limit_train_batches")
        self._loop.batch_progress.increment_started()
        with trainer.profiler.profile("run_training_batch"), torch.enable_grad():  # type: ignore[attr-defined]
            keywords = self._loop._build_kwargs(OrderedDict(), batch, number)
            result = self._optimization._training_step(keywords)
            if result.closure_loss is None:
                return {}, batch
            if backward:
                call._call_strategy_hook(
                    trainer, "backward", result.closure_loss, trainer.optimizers[0]
                )
        return result.asdict(), batch

    def _record(self, outputs: dict[str, Any], *, last: bool) -> None:
        self._results.record(self._run, last=last)
        if outputs:
            loss = outputs["loss"].item() * self._run.size
            self._run.replica.record(_LOSS, loss, "avg", DECISIVE if last else 1)

    def _rehearse(self) -> None:
        """Runs a batch forward and drops the result, on a replica that has had none this epoch.

        The hooks that end a batch or an epoch may need something that training_step has left.
        """
        number = self._run.progress.batch
        self._counters.before_batch(number)
        self._loop.batch_progress.increment_ready()
        with self._run.excused():
            self._latest = self._train_on(next(iter(self._loader)), number, backward=False)
        self._results.discard()


def _may_collect(module: LightningModule, hooked: Iterable[Callback | LightningModule]) -> bool:
    """Whether the end of an epoch may look at what its batches have left in this process."""
    homes = (getattr(each.on_train_epoch_end, "__module__", "") for each in hooked)
    own_hook = not all(home.startswith("lightning.") for home in homes)
    return own_hook or any(isinstance(each, Metric) for each in module.modules())
