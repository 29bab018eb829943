"""Lets a pipeline's schedule run more than once in a step."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightship.torch import _private
from lightship.torch._model import Model
from lightship.torch._shards import local


class MicrobatchScaling:
    """Keeps a schedule from dividing a batch's gradients twice.

    By default a schedule ends by dividing `.grad` by its number of micro-batches. That would divide
    the earlier batches of the step again, so the result would depend on how many a replica has.
    The division is therefore undone before the stage's next batch, and the last one counts.
    """

    def __init__(self, model: Model, on_write: Callable[[str, torch.Tensor], None]) -> None:
        """`on_write` hears of each gradient that has changed, which is not the loop's doing."""
        self._model = model
        self._on_write = on_write
        self._waiting: dict[nn.Module, RemovableHandle] = {}
        self._stop_watching = _private.watch_pipeline_scaling(self._on_scaled)

    def close(self) -> None:
        self.keep()
        self._stop_watching()

    def keep(self) -> None:
        """Leaves the gradients as they are, since no batch will be added to them."""
        while self._waiting:
            self._waiting.popitem()[1].remove()

    def _on_scaled(self, stage: nn.Module, factor: int) -> None:
        if factor == 1:
            return
        inside = {id(parameter) for parameter in stage.parameters()}
        names = [name for name, p in self._model.parameters.items() if id(p) in inside]
        self._write(names, 1)
        if names and stage not in self._waiting:
            undo = partial(self._undo, names, factor)
            self._waiting[stage] = stage.register_forward_pre_hook(undo)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _undo(self, names: list[str], factor: int, stage: nn.Module, _: object) -> None:
        if torch.is_grad_enabled():
            self._waiting.pop(stage).remove()
            self._write(names, factor)

    def _write(self, names: list[str], factor: int) -> None:
        for name in names:
            if (gradient := self._model.parameters[name].grad) is not None:
                if factor != 1:
                    local(gradient).mul_(factor)
                self._on_write(name, gradient)
