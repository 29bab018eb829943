"""Accelerate's Accelerator, in a job whose replicas come and go."""

import atexit
import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import send_to_device
from torch import nn
from torch.utils.data import DataLoader

from lightship import _mailbox
from lightship._errors import UsageError
from lightship.accelerate import _settings
from lightship.accelerate._checkpoints import Checkpoints
from lightship.accelerate._loop import Loop
from lightship.accelerate._wrappers import PreparedLoader, PreparedScheduler
from lightship.torch import _run_directory
from lightship.torch._replica import Replica
from lightship.torch._run import Listener, Run, batches_per_step, tensorboard_keywords

_TRIGGER = "lightship_trigger"
_MOST_EARLY_LOGS = 1000


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Takes the place of Accelerate's. The replicas share each step's accumulated batches.

        accelerator = Accelerator(gradient_accumulation_steps=8)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for epoch in range(3):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch).loss)
                    optimizer.step()
                    optimizer.zero_grad()

    A joiner gets what has been prepared or registered for checkpointing, and none of the script's
    variables, so count steps by `global_step`. `num_processes`, `gather` and `reduce` span one
    replica. docs/accelerate.md has the rest.
    """

    def __init__(
        self, *args: Any, lightship: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        """`lightship` has keywords for the Replica, such as `min_replicas`."""
        _settings.refuse_engines(
            kwargs.get("deepspeed_plugin") or kwargs.get("deepspeed_plugins"),
            kwargs.get("megatron_lm_plugin"),
        )
        self.__options = dict(lightship or {})
        self.__loop: Loop | None = None
        self.__wrapped: dict[nn.Module, nn.Module] = {}
        self.__loaders: list[PreparedLoader] = []
        # Calls that wait until this replica is the primary.
        self.__start_trackers: list[Callable[[], None]] = []
        self.__early_logs: list[Callable[[], None]] = []
        self.__trigger_set = self.__triggered = False
        super().__init__(*args, **kwargs)
        _settings.check(self)
        self.__checkpoints = Checkpoints(self)
        self.gradient_accumulation_steps: int = batches_per_step(
            self.gradient_accumulation_steps, self.__options
        )

    @property
    def global_step(self) -> int:
        """The job's updates so far, with the one that `sync_gradients` says is due."""
        return self.__loop.run.progress.step if self.__loop else 0

    def epochs(self, count: int) -> Iterator[int]:
        """In place of range(count), it goes straight to the job's epoch after a join or a load."""
        return self.__connected().epochs(count)

    @property
    def replica(self) -> Replica:
        """For `record`, `metrics` and the like. It connects, so prepare everything first."""
        return self.__connected().run.replica

    # Preparing.

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        plain = evaluation_mode or _settings.is_alone(self)
        wrapped = super().prepare_model(model, device_placement, plain)
        self.__wrapped.setdefault(model, wrapped)
        return wrapped

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        self.__require_unconnected("an optimizer was prepared")
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        self.__require_unconnected("a scheduler was prepared")
        prepared = PreparedScheduler(super().prepare_scheduler(scheduler), self.__if_due)
        self._schedulers[-1] = prepared
        return prepared

    def prepare_data_loader(self, data_loader: DataLoader[Any], *args: Any, **kwargs: Any) -> Any:
        if isinstance(data_loader, PreparedLoader):
            return data_loader
        stock = super().prepare_data_loader(data_loader, *args, **kwargs)
        self.__loaders.append(PreparedLoader(data_loader, stock, self.__iterate))
        return self.__loaders[-1]

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Heals carry them too."""
        self.__require_unconnected("an object was registered")
        super().register_for_checkpointing(*objects)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """The training data goes on from its place in the checkpoint, if that has one."""
        if dataloader is not self.__training_loader():
            return super().skip_first_batches(getattr(dataloader, "stock", dataloader), num_batches)
        if (progress := self.__connected().run.progress).step == 0:
            progress.batch = num_batches
        return dataloader

    # The loop's body.

    @contextlib.contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """`sync_gradients` turns true in the `backward` that commits a step, and not before."""
        reduces = self.__loop is None or self.__loop.reduces_next
        with contextlib.ExitStack() as stack:
            if not (reduces or self.gradient_state.plugin_kwargs.get("sync_each_batch")):
                for model in models:
                    stack.enter_context(self.no_sync(model))
            yield

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        loop = self.__connected()
        if self.__trigger_set and loop.run.in_step:
            loop.run.replica.record(_TRIGGER, 1, "max")
        loop.backward(functools.partial(super().backward, loss, **kwargs))
        if self.sync_gradients and _TRIGGER in loop.run.replica.metrics:
            self.__trigger_set, self.__triggered = False, True

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """Until `sync_gradients`, the gradients are a part of the step's. It then gives 0."""
        if not self.sync_gradients:
            return torch.zeros((), device=self.device)
        return super().clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        if self.sync_gradients:
            super().clip_grad_value_(parameters, clip_value)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        if self.sync_gradients:
            super().unscale_gradients(optimizer)

    def set_trigger(self) -> None:
        """All replicas see it once the next step is committed."""
        self.__trigger_set |= not self.__hurries

    def check_trigger(self) -> bool:
        triggered, self.__triggered = self.__triggered, False
        return triggered

    # Logging and saving, which are the primary's.

    @property
    def is_main_process(self) -> bool:
        """From the first step on, it is true in only one replica, which may change."""
        return self.__leads and bool(super().is_main_process)

    @property
    def is_local_main_process(self) -> bool:
        return self.__leads and bool(super().is_local_main_process)

    def on_main_process(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def if_main(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if self.is_main_process else None

        return if_main

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.__leads:
            super().print(*args, **kwargs)

    def init_trackers(self, project_name: str, config: Any = None, init_kwargs: Any = None) -> None:
        """They start when this replica becomes the primary."""
        keywords = dict(init_kwargs or {})
        keywords["tensorboard"] = {**tensorboard_keywords(), **keywords.get("tensorboard", {})}
        self.__start_trackers.append(
            functools.partial(super().init_trackers, project_name, config, keywords)
        )
        if self.__begun:
            self.__on_primary(self.__leads)

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Inside the loop's body, only a call after the commit counts, so each step logs once."""
        if not self.__begun:
            if len(self.__early_logs) < _MOST_EARLY_LOGS:
                self.__early_logs.append(functools.partial(super().log, *args, **kwargs))
        elif self.__leads and self.__is_between_steps:
            super().log(*args, **kwargs)

    def save(self, *args: Any, **kwargs: Any) -> None:
        self.__as_primary(functools.partial(super().save, *args, **kwargs))

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self.__as_primary(functools.partial(super().save_model, *args, **kwargs))

    def save_state(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> Path | None:
        """Call it on all replicas. The primary writes, and the directory appears whole.

        Between two batches of a step it saves nothing, and returns None.
        """
        loop, stock = self.__connected(), super().save_state
        if loop.catching_up or not self.__is_between_steps:
            return None
        return self.__checkpoints.save(loop.run, output_dir, lambda to: stock(to, *args, **kwargs))

    def load_state(self, input_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Before the loop it resumes, unless the job is running. After the loop it only loads."""
        directory = self.__checkpoints.to_load(input_dir)
        if self.__begun:
            self.__finish()
        super().load_state(str(directory), *args, **kwargs)
        if self.__begun or not (self._optimizers and self.__loaders):
            return
        loop = self.__connected()
        if _run_directory.load(loop.run, directory):
            loop.resume()
        else:
            _warn(
                f"{directory} was saved without Lightship, so global_step and epochs() start at 0"
            )

    def end_training(self) -> None:
        """Ends the job. Without it, that happens when the script exits."""
        if sys.exc_info()[1] is None:  # A `finally` may call it as this replica fails.
            self.__finish()
        if not self.__begun:
            self.__on_primary(True)
        super().end_training()

    @property
    def __begun(self) -> bool:
        return self.__loop is not None and self.__loop.begun

    @property
    def __leads(self) -> bool:
        loop = self.__loop
        return loop is None or not loop.begun or (loop.run.is_primary and not loop.catching_up)

    @property
    def __hurries(self) -> bool:
        """Nobody uses what a joiner makes of an evaluation, and the others may be waiting."""
        return self.__loop is not None and (self.__loop.catching_up or not self.__loop.run.whole)

    @property
    def __is_between_steps(self) -> bool:
        return self.__loop is None or not self.__loop.awaits_commit

    def __as_primary(self, duty: Callable[[], None]) -> None:
        loop = self.__loop
        if self.__leads:
            duty()
        elif loop is not None and not (loop.catching_up or loop.run.in_step):
            loop.run.as_primary(duty)

    def __training_loader(self) -> PreparedLoader | None:
        return next(iter([each for each in self.__loaders if each.shuffles] + self.__loaders), None)

    def __iterate(self, loader: PreparedLoader) -> Iterator[Any]:
        if loader is self.__training_loader() and self._optimizers and torch.is_grad_enabled():
            for batch in self.__connected().batches():
                if self.device_placement:
                    batch = send_to_device(batch, self.device, self.non_blocking)
                yield batch
            return
        loop = self.__loop
        hurries = self.__hurries
        for batch in islice(loader.stock, 1 if hurries else None):
            if loop is not None:
                loop.run.excuse()
            yield batch
        if hurries:
            loader.stock.end()  # type: ignore[attr-defined]

    def __require_unconnected(self, what: str) -> None:
        if self.__loop is not None:
            raise UsageError(f"{what} too late for heals to carry it; do that before the loop")

    def __connected(self) -> Loop:
        if self.__loop is not None:
            return self.__loop
        loader, optimizers = self.__training_loader(), [o.optimizer for o in self._optimizers]
        if loader is None or not optimizers or not self._models:
            raise UsageError("pass the model, the optimizer and the DataLoader to prepare() first")
        scheduled = any("initial_lr" in group for o in optimizers for group in o.param_groups)
        if scheduled and not (self._schedulers or self.__options.get("state")):
            raise UsageError(
                "an optimizer has a scheduler that is not prepared, so it would advance with each "
                "replica's own batches; pass it to accelerator.prepare()"
            )
        if self._save_model_state_pre_hook and not self._custom_objects:
            _warn(
                "a joiner does not get what only a save hook knows of, such as an average of the "
                "weights; pass that to accelerator.register_for_checkpointing()"
            )
        state = {f"scheduler{n}": each for n, each in enumerate(self._schedulers)}
        state |= {f"registered{n}": each for n, each in enumerate(self._custom_objects)}
        run = Run(
            [self.__wrapped.get(model, model) for model in self._models],
            optimizers,
            loader.for_training,
            Listener(self.__on_primary, self.__save_on_leaving),
            accumulation=self.gradient_accumulation_steps,
            state=state,
            scaler=self.scaler,
            op="sum",  # `backward` divides the loss.
            options=self.__options,
        )
        self.__checkpoints.attach(run)
        self.__loop = Loop(run, self._optimizers, loader.first_batch, self.__set_update_due)
        atexit.register(self.__at_exit)
        return self.__loop

    def __set_update_due(self, due: bool) -> None:
        self.sync_gradients: bool = due

    def __if_due(self, values: list[Any]) -> list[Any] | None:
        """A scheduler's arguments, such as a validation loss, or None if it must not step."""
        loop = self.__loop
        if loop is None or not loop.begun:
            return values
        if loop.catching_up or loop.awaits_commit:
            return None
        plain = [each.item() if hasattr(each, "item") else each for each in values]
        return loop.run.agree(plain) if plain else plain

    def __on_primary(self, primary: bool) -> None:
        if primary:
            calls = self.__start_trackers + ([] if self.__begun else self.__early_logs)
            self.__start_trackers, self.__early_logs = [], []
            for call in calls:
                call()

    def __save_on_leaving(self) -> None:
        self.__checkpoints.save_on_leaving(self.__connected().run, super().save_state)

    def __finish(self) -> None:
        if self.__loop is not None:
            self.__loop.finish()

    def __at_exit(self) -> None:
        # Python sets sys.last_value for an uncaught exception. The exit code is settled by now.
        # A script that has left in the middle of a step has failed too, whatever it has caught.
        if not (hasattr(sys, "last_value") or self.__connected().run.in_step):
            with contextlib.suppress(SystemExit):
                self.__finish()


def _warn(text: str) -> None:
    _mailbox.log(logging.WARNING, text)
