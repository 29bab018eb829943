"""The state of the step interface."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from lightship.torch import _pieces
from lightship.torch._pieces import Piece


class TrainingState:
    """Everything that an update changes, by name. Heals and checkpoints carry the same pieces."""

    def __init__(
        self, register_for_heals: Callable[..., None], progress: Piece, mesh: DeviceMesh | None
    ) -> None:
        """`register_for_heals` is the plain Manager's `register_state`."""
        self._register_for_heals = register_for_heals
        self._pieces: dict[str, Piece] = {}
        # The step and the batches used so far. A heal carries these by itself.
        self.progress = progress
        # The mesh onto which a checkpoint's DTensors are loaded.
        self.mesh = mesh

    @property
    def pieces(self) -> Mapping[str, Piece]:
        """All that has been registered, in that order."""
        return self._pieces

    def register(
        self,
        name: str,
        array: object = None,
        *,
        save: Callable[[], object] | None = None,
        load: Callable[[Any], object] | None = None,
        replicated: bool = True,
    ) -> None:
        """Adds a piece, such as a framework's own counters, as `Manager.register_state` does.

        Call it between steps. If it raises, nothing has been added.
        """
        self._register_for_heals(name, array, save=save, load=load, replicated=replicated)
        piece = Piece(save, load) if save and load else _pieces.of_array(name, array)
        self._pieces[name] = piece._replace(replicated=replicated)
