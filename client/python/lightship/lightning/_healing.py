"""What a Trainer remembers outside its model, its optimizer and its schedulers."""

from collections.abc import Mapping
from typing import Any, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.trainer import call

from lightship.torch._copies import copied

_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


class Part(Protocol):
    def save(self) -> Any: ...

    def load(self, saved: Any) -> None: ...


class TrainerState:
    """The states of the callbacks and the data module, the latest metrics, and the `parts`.

    It may differ between replicas, as a timer does, and so is not audited.
    """

    def __init__(self, trainer: Trainer, **parts: Part) -> None:
        self._trainer = trainer
        self._parts = parts
        self._data = trainer.datamodule  # type: ignore[attr-defined]
        self._validation = trainer.fit_loop.epoch_loop.val_loop
        self._averages = [
            callback._average_model
            for callback in trainer.callbacks  # type: ignore[attr-defined]
            if isinstance(callback, WeightAveraging) and callback._average_model is not None
        ]

    def save(self) -> dict[str, Any]:
        trainer, validation = self._trainer, self._validation
        return {
            **{name: part.save() for name, part in self._parts.items()},
            "callbacks": call._call_callbacks_state_dict(trainer),
            "data": None if self._data is None else self._data.state_dict(),
            "averages": [dict(model.state_dict()) for model in self._averages],
            "metrics": {name: getattr(trainer._logger_connector, name) for name in _METRICS},
            "should_stop": bool(trainer.should_stop),
            "validated": validation._has_run,
            "validation_batches": dict(validation._seen_batches_per_dataloader),
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        trainer, validation = self._trainer, self._validation
        # A ModelCheckpoint takes its state only once it has the same directory.
        for name, part in self._parts.items():
            part.load(saved[name])
        call._call_callbacks_load_state_dict(trainer, {"callbacks": saved["callbacks"]})
        if saved["data"]:
            self._data.load_state_dict(saved["data"])
        for model, weights in zip(self._averages, saved["averages"], strict=False):
            model.load_state_dict(weights)
        vars(trainer._logger_connector).update(copied(saved["metrics"]))
        trainer.should_stop, validation._has_run = saved["should_stop"], saved["validated"]
        validation._seen_batches_per_dataloader.update(saved["validation_batches"])
