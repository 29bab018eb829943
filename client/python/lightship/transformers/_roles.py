"""Makes Transformers' "process zero" follow the job's primary."""

from functools import partial
from typing import Any

from transformers.trainer_callback import ExportableState

from lightship.torch._run import tensorboard_keywords


class Roles:
    """All of Transformers asks the training arguments for a process's index, and acts on a 0.

    So in every replica but the primary, the arguments get a copy of the distributed state with
    other indices. The Accelerator keeps the true one, by which the ranks divide the data.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._true = true = trainer.args.distributed_state
        self._following = object.__new__(type(true))
        vars(self._following).update(
            vars(true),
            process_index=true.process_index + true.num_processes,
            local_process_index=true.local_process_index + true.num_processes,
        )
        self._announced_as_follower = False
        for callback in trainer.callback_handler.callbacks:
            if writer := vars(callback).get("_SummaryWriter"):
                callback._SummaryWriter = partial(writer, **tensorboard_keywords())

    def on_primary(self, primary: bool) -> None:
        trainer = self._trainer
        trainer.args.distributed_state = self._true if primary else self._following
        trainer.state.is_world_process_zero = trainer.is_world_process_zero()
        trainer.state.is_local_process_zero = trainer.is_local_process_zero()
        if primary and self._announced_as_follower:
            self._announced_as_follower = False
            self._announce_again()

    def announce_training(self) -> None:
        trainer = self._trainer
        self._announced_as_follower = trainer.args.distributed_state is self._following
        handler = trainer.callback_handler
        trainer.control = handler.on_train_begin(trainer.args, trainer.state, trainer.control)

    def _announce_again(self) -> None:
        """Reporters and progress bars set up in `on_train_begin`, and only on process zero.

        A callback that exports its state would start that afresh, and is left alone.
        """
        trainer, handler = self._trainer, self._trainer.callback_handler
        callbacks = handler.callbacks
        handler.callbacks = [each for each in callbacks if not isinstance(each, ExportableState)]
        try:
            for callback in handler.callbacks:
                if vars(callback).get("_initialized") is True:
                    vars(callback)["_initialized"] = False
            handler.call_event("on_train_begin", trainer.args, trainer.state, trainer.control)
        finally:
            handler.callbacks = callbacks
