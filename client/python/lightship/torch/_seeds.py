"""Which ranks of a replica draw the same random numbers."""

from collections.abc import Callable

import torch

from lightship.torch import _private, _random
from lightship.torch._model import Model


class Seeds:
    """Seeds one rank's generators. Ranks with equal keys get equal numbers.

    Ranks that read the same samples start a batch alike, so they agree on any data that the loop
    draws, and tensor-parallel ones on their dropout. Stages and context-parallel ranks would then
    repeat one another's masks, so they part ways as the forward pass enters the model.
    """

    def __init__(
        self,
        model: Model,
        *,
        batch: int,
        forward: tuple[int, ...],
        update: tuple[int, ...],
        pipelined: bool,
    ) -> None:
        """The keys are for the start of a batch, for its forward pass, and for an update."""
        self._model = model
        self._batch, self._forward, self._update = batch, forward, update
        self._pipelined = pipelined
        self._mesh = model.mesh
        self._undo: list[Callable[[], None]] | None = None

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def for_batch(self, seed: int, index: int) -> None:
        if self._undo is None:
            roots = self._model.roots if any(self._forward) else []
            self._undo = [root.register_forward_pre_hook(self._part).remove for root in roots]
            if self._pipelined:
                self._undo.append(_private.keep_shape_inference_from_drawing(_random.remember))
        self._seed(seed, "step", index, self._batch)

    def for_update(self, seed: int, step: int) -> None:
        self._seed(seed, "update", step, *self._update)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _part(self, *_: object) -> None:
        """It depends only on the generator's state, so activation checkpointing can repeat it."""
        self._seed(int(torch.randint(2**62, (), device="cpu")), *self._forward)

    def _seed(self, *parts: int | str) -> None:
        if self._mesh is not None and self._mesh.device_type != "cpu":
            # Older releases keep this seed apart. Later ones put it where the next line does.
            _private.seed_dtensors(_random.derive(*parts) % 2**63, self._mesh)
        _random.seed_torch(*parts)
