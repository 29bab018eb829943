"""Has the loggers and the progress bar follow the primary."""

import csv
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.fabric.utilities.logger import _add_prefix
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.loggers.utilities import _log_hyperparams
from lightning.pytorch.utilities import rank_zero_only

from lightship.lightning._patches import Patches
from lightship.torch._run import Run, tensorboard_keywords


def let_log(allowed: bool) -> None:
    """Every logger of Lightning's looks at this one number, and does nothing unless it is 0."""
    rank_zero_only.rank = 0 if allowed else 1  # type: ignore[attr-defined]


class Loggers:
    """All primaries of a job write to one version's directory, each where the last one stopped."""

    def __init__(self, trainer: Trainer, run: Run, patches: Patches) -> None:
        self._trainer = trainer
        self._run = run
        self._versioned = [
            each for each in trainer.loggers if isinstance(each, CSVLogger | TensorBoardLogger)
        ]
        self._tables = [each for each in trainer.loggers if isinstance(each, CSVLogger)]
        self._owes_hyperparameters = trainer.enable_autolog_hparams
        for logger in self._tables:
            patches.method(
                logger, "log_metrics", partial(self._log_row, logger, logger.log_metrics)
            )
        for board in self._versioned:
            if isinstance(board, TensorBoardLogger):
                board._kwargs = tensorboard_keywords() | board._kwargs
        if bar := trainer.progress_bar_callback:
            bar.teardown(trainer, trainer.lightning_module, "fit")  # The sanity check's.
            bar.disable()

    def on_primary(self, primary: bool, *, training: bool) -> None:
        """`training` is whether on_train_start has been called."""
        trainer, module = self._trainer, self._trainer.lightning_module
        for logger in trainer.loggers:
            logger.save()
        let_log(primary)
        for logger in self._tables if primary and self._run.progress.step else ():
            logger._experiment = _Continuation(logger.log_dir)
        if primary and self._owes_hyperparameters:
            self._owes_hyperparameters = False
            _log_hyperparams(trainer)
        if (bar := trainer.progress_bar_callback) is None:
            return
        if primary:
            bar.enable()
            if training:
                bar.on_train_start(trainer, module)
                bar.on_train_epoch_start(trainer, module)
        else:
            if training:
                bar.on_train_end(trainer, module)
            bar.teardown(trainer, module, "fit")
            bar.disable()

    def save(self) -> list[int | str]:
        return [logger.version for logger in self._versioned]

    def load(self, versions: list[int | str]) -> None:
        for logger, version in zip(self._versioned, versions, strict=False):
            if logger.version != version:
                logger._version, logger._experiment = version, None

    def _log_row(
        self,
        logger: CSVLogger,
        log: Callable[..., None],
        metrics: Mapping[str, Any],
        step: int | None = None,
    ) -> None:
        """A table shows what is in it, so a successor can add a row that a lost primary owed."""

        def write() -> None:
            log(metrics, step)
            logger.save()

        def make_up() -> None:
            names = _add_prefix(metrics, logger._prefix, logger.LOGGER_JOIN_CHAR)
            rows = (row for row in _rows(logger.experiment) if row["step"] == str(step))
            if step is not None and not any(all(map(row.get, names)) for row in rows):
                write()

        self._run.as_primary(write if self._run.is_primary else make_up)


class _Continuation(ExperimentWriter):
    """Adds to the metrics.csv that is there, which Lightning's writer would delete."""

    def _check_log_dir_exists(self) -> None:
        if self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])


def _rows(writer: Any) -> list[dict[str, str]]:
    if not writer._fs.isfile(writer.metrics_file_path):
        return []
    with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
        return list(csv.DictReader(file))
