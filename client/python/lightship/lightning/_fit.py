"""The loop that takes the place of Lightning's own for epochs and batches."""

import logging
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call

from lightship import _mailbox
from lightship.lightning import _refusals
from lightship.lightning._checkpoints import Checkpoints
from lightship.lightning._counters import Counters
from lightship.lightning._healing import TrainerState
from lightship.lightning._loggers import Loggers
from lightship.lightning._metrics import SharedResults, agree_on
from lightship.lightning._patches import Patches
from lightship.lightning._step import Step
from lightship.torch import _pieces
from lightship.torch._copies import copied
from lightship.torch._run import Listener, Run

_SHOULD_STOP = "should_stop"


class Fit:
    """One `Trainer.fit` in a job. Making it joins the job."""

    def __init__(self, trainer: Trainer, options: Mapping[str, Any], patches: Patches) -> None:
        self._trainer = trainer
        self._loop = loop = trainer.fit_loop.epoch_loop
        (optimizer,) = trainer.optimizers
        _refusals.check_optimizer(optimizer)
        loader, length = _refusals.only_loader(trainer), trainer.num_training_batches
        limit = trainer.limit_train_batches if length == float("inf") else length
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self.run = run = Run(
            trainer.lightning_module,
            [optimizer],
            loader,
            Listener(self._on_primary, self._save_on_leaving),
            accumulation=trainer.accumulate_grad_batches,
            epoch_limit=limit if isinstance(limit, int) else None,
            state={f"scheduler{index}": each for index, each in enumerate(schedulers)},
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            op="sum",
            options=options,
        )
        patches.callback(run.replica.close)
        self._counters = Counters(trainer, run)
        self._results = loop._results = SharedResults(trainer.lightning_module)
        self._loggers = Loggers(trainer, run, patches)
        self._checkpoints = Checkpoints(trainer, run, patches)
        self._step = Step(trainer, run, loader, self._counters, self._results, patches)
        self._state = TrainerState(
            trainer,
            counters=self._counters,
            results=self._results,
            loggers=self._loggers,
            checkpoints=self._checkpoints,
        )
        self._validating = False
        self._lightning_would_validate = loop._should_check_val_fx
        self._end_validation_epoch = loop.val_loop._on_evaluation_epoch_end
        patches.method(loop, "_should_check_val_fx", lambda _: self._validating)
        patches.method(loop.val_loop, "_on_evaluation_epoch_end", self._agree_on_validation)
        self._started = False  # This process has called on_train_start.
        self._epoch: int | None = None  # For which it has called on_train_epoch_start.
        self._wants_to_stop = False

    def resume(self, record: Mapping[str, Any] | None) -> None:
        """`record` is the run's, from the checkpoint that Lightning has restored, if it has one."""
        if record is None:
            self._counters.adopt_stock_checkpoint()
        else:
            self.run.load_state_dict(record)

    def train(self) -> None:
        trainer, run, state = self._trainer, self.run, self._state
        self._loop.restarting = False
        self._set_up_validation()
        run.replica.register_state("trainer", save=state.save, load=state.load, replicated=False)
        while run.begin():
            self._catch_up()
            self._compute()
            if run.commit():
                self._update()
        self._counters.at_the_end()
        if self._started:
            trainer.fit_loop.on_run_end()

    def _catch_up(self) -> None:
        """Calls the hooks that the start of the job, a resume or a heal has left out."""
        self._counters.between_steps()
        if not self._started:
            self._started = True
            with self.run.excused():
                self._trainer.fit_loop.on_run_start()
        if (
            self.run.whole
            and not self._stop_if_done()
            and self._epoch != self._trainer.current_epoch
        ):
            with self.run.excused():
                self._start_epoch()

    def _compute(self) -> None:
        """Any replica's wish to stop rides on the vote, and so takes effect on all at one step."""
        agreed = self._trainer.should_stop
        self._step.compute()
        self._settle_stop(agreed)
        if agreed or self._wants_to_stop:
            self.run.replica.record(_SHOULD_STOP, 1, "max")

    def _update(self) -> None:
        trainer, run, step = self._trainer, self.run, self._step
        trainer.should_stop = _SHOULD_STOP in run.replica.metrics
        self._wants_to_stop &= not trainer.should_stop
        step.update()
        if run.whole:
            step.end_last_batch()
        step.zero_gradients()
        _refusals.check_accumulation(trainer, run.size)
        if not run.whole:
            return
        if step.has_own_end:
            self._agree_on_stop()
        self._validating = self._validation_is_due()
        self._loop.on_advance_end(None)  # type: ignore[arg-type]
        if self._validating:
            self._agree_on_stop()
        if run.progress.epoch_ended or self._is_cut_short():
            self._end_epoch()
            if not self._stop_if_done():
                self._counters.between_steps()
                self._start_epoch()

    def _start_epoch(self) -> None:
        """If the job has started this epoch already, the hooks must not change its state again.

        They are still called, since they may set up attributes that no heal carries.
        """
        trainer, counters = self._trainer, self._counters
        self._epoch = trainer.current_epoch
        pieces: list[Any] = []
        if counters.epochs_started > self._epoch:
            pieces = [self._state, _pieces.of_settings(trainer.optimizers[0])]
        before = [copied(piece.save()) for piece in pieces]
        counters.epochs_started = self._epoch + 1
        counters.between_steps()
        trainer._logger_connector.epoch_end_reached()
        call._call_callback_hooks(trainer, "on_train_epoch_start")
        call._call_lightning_module_hook(trainer, "on_train_epoch_start")
        for piece, saved in zip(pieces, before, strict=True):
            piece.load(saved)

    def _end_epoch(self) -> None:
        trainer, loop, connector = self._trainer, self._loop, self._trainer._logger_connector
        hook, epochs = "on_train_epoch_end", trainer.fit_loop.epoch_progress
        connector.epoch_end_reached()
        epochs.increment_processed()
        call._call_callback_hooks(trainer, hook, monitoring_callbacks=False)
        call._call_lightning_module_hook(trainer, hook)
        agree_on(self.run, self._results, on_step=False)
        call._call_callback_hooks(trainer, hook, monitoring_callbacks=True)
        connector.on_epoch_end()
        if self.run.progress.epoch_ended:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        loop._batches_that_stepped -= 1  # The epoch's metrics belong to its last step.
        connector.update_train_epoch_metrics()
        loop._batches_that_stepped += 1
        epochs.increment_completed()
        self._agree_on_stop()

    def _is_cut_short(self) -> bool:
        trainer = self._trainer
        at_limit = 0 <= trainer.max_steps <= trainer.global_step
        return at_limit or (trainer.should_stop and trainer.fit_loop._can_stop_early)

    def _stop_if_done(self) -> bool:
        if not self.run.stopping and self._trainer.fit_loop.done:
            self.run.stop(by_majority=True)  # A joiner may have been started with an old limit.
        return self.run.stopping

    def _agree_on_stop(self) -> None:
        self._settle_stop(self.run.agree(bool(self._trainer.should_stop)))

    def _settle_stop(self, agreed: bool) -> None:
        self._wants_to_stop |= bool(self._trainer.should_stop) and not agreed
        self._trainer.should_stop = agreed

    def _set_up_validation(self) -> None:
        """Lightning may put this off for epochs, and would then forget what a heal has brought."""
        trainer = self._trainer
        if not trainer.enable_validation:
            return
        trainer.validating = True
        self._loop.val_loop.setup_data()
        trainer.training = True
        interval = trainer.val_check_batch
        whole_epochs = interval == trainer.num_training_batches
        if isinstance(interval, int) and interval % self.run.size and not whole_epochs:
            _mailbox.log(
                logging.WARNING,
                f"val_check_interval is {interval} batches and a step has {self.run.size}, so "
                "validation waits for the end of the step in which it falls due",
            )

    def _validation_is_due(self) -> bool:
        trainer, interval = self._trainer, self._trainer.val_check_batch
        due = self._lightning_would_validate(None)  # type: ignore[arg-type]
        if interval is None:  # It goes by the clock.
            return trainer.enable_validation and bool(self.run.agree(due))
        if due or not isinstance(interval, int) or not self._loop._should_check_val_epoch():
            return due
        within_epoch = trainer.check_val_every_n_epoch is not None
        if within_epoch and interval == trainer.num_training_batches:
            return self.run.progress.epoch_ended  # A stream's length may be only a guess.
        return self._counters.has_passed(interval, within_epoch=within_epoch)

    def _agree_on_validation(self) -> None:
        self._end_validation_epoch()
        agree_on(self.run, self._loop.val_loop._results, on_step=False)

    def _on_primary(self, primary: bool) -> None:
        """A stranded replica only saves. A logger may be slow to open, or another replica's."""
        if not self.run.replica.__lightship_steps__().position.stranded:
            self._loggers.on_primary(primary, training=self._started)

    def _save_on_leaving(self) -> None:
        self._counters.between_steps()
        self._checkpoints.save_on_leaving()
