"""The Strategy that a script gives to its Trainer."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn

from lightship.lightning import _refusals
from lightship.lightning._files import Files, Moment
from lightship.lightning._fit import Fit
from lightship.lightning._loggers import let_log
from lightship.lightning._patches import Patches
from lightship.torch._run import Run, batches_per_step

T = TypeVar("T")

_KEY = "lightship"


class LightshipStrategy(SingleDeviceStrategy):
    """Makes `Trainer.fit` one replica of a Lightship job.

        trainer = Trainer(strategy=LightshipStrategy(), accumulate_grad_batches=6)

    The replicas share each step's accumulated batches, so the result is that of one process. To the
    Trainer the world is this replica, except that `is_global_zero` follows the job's primary.
    """

    strategy_name = "lightship"

    def __init__(self, **options: Any) -> None:
        """`options` are keywords of `lightship.torch.Replica`, such as `min_replicas`."""
        super().__init__()
        self._options = options
        self._patches = Patches()
        self._files = Files()
        self._run: Run | None = None
        self._fitting = False
        self._resumed: Mapping[str, Any] | None = None
        # The Trainer fills in these three.
        self.parallel_devices: list[torch.device] = []
        self.num_nodes = 1
        self._layer_sync: object = None
        # A Trainer of the other package then gets as far as an error that says what is wrong.
        if other := sys.modules.get("pytorch_lightning.strategies"):
            other.Strategy.register(LightshipStrategy)

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0] if self.parallel_devices else super().root_device

    @property
    def is_global_zero(self) -> bool:
        """Until it has joined a job, each replica prepares for itself."""
        return self._run is None or self._run.is_primary

    def _configure_launcher(self) -> None:
        """Lightship's agent starts the processes. The Trainer calls this once it is configured."""
        _refusals.check_hardware(
            self.accelerator, self.parallel_devices, self.num_nodes, self._layer_sync
        )

    def setup_environment(self) -> None:
        super().setup_environment()
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        if trainer.state.fn != TrainerFn.FITTING:
            return
        if self._run is not None:
            _refusals.refuse("a second fit", "a job has one. Start another job, with ckpt_path")
        _refusals.check_script(trainer)
        size = batches_per_step(trainer.accumulate_grad_batches, self._options)
        trainer.accumulate_grad_batches = size
        # A logger that is opened now would make a new version, or delete the job's table.
        let_log(False)
        self._fitting, self._resumed = True, None
        self._patches.method(trainer.fit_loop, "run", partial(self._fit, trainer))
        # Lightning would answer SIGTERM with exit code 0 and no save, where it asks for a drain.
        self._patches.method(trainer._signal_connector, "register_signal_handlers", lambda: None)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Only a `fit` that resumes calls this."""
        super().load_optimizer_state_dict(checkpoint)
        self._resumed = {_KEY: checkpoint.get(_KEY)}

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._fitting and self._run is not None:
            self._run.excuse()
        return super().validation_step(*args, **kwargs)

    def broadcast(self, obj: T, src: int = 0) -> T:
        """Callbacks broadcast what they have decided by their clocks. Other values stay local."""
        return cast(T, self.reduce_boolean_decision(obj)) if isinstance(obj, bool) else obj

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Between steps, all replicas take the decision of the first to ask."""
        if self._fitting and self._run is not None:
            return bool(self._run.agree(bool(decision)))
        return decision

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self._run is not None:
            checkpoint[_KEY] = self._run.state_dict()
        self._do(self._files.write, checkpoint, filepath, storage_options)

    def remove_checkpoint(self, filepath: Any) -> None:
        self._do(self._files.remove, filepath)

    def teardown(self) -> None:
        self._fitting = False
        self._patches.close()
        let_log(self.is_global_zero)
        super().teardown()

    def _do(self, change: Callable[..., None], *arguments: object) -> None:
        """Outside the job no replica can wait for another's file, so each writes its own."""
        if self._fitting and self._run is not None:
            moment = Moment.of(self._run)
            self._run.as_primary(partial(change, self.checkpoint_io, moment, *arguments))
        else:
            change(self.checkpoint_io, None, *arguments)

    def _fit(self, trainer: Trainer) -> None:
        loop = trainer.fit_loop
        loop.setup_data()
        if loop._data_fetcher is None or loop.max_batches == 0:
            return
        loop._data_fetcher.teardown()  # Ends the workers that Lightning has started.
        loop._data_fetcher = None
        fit = Fit(trainer, self._options, self._patches)
        self._run = fit.run
        if self._resumed is not None:
            fit.resume(self._resumed[_KEY])
        fit.train()
