"""The state of the step interface."""

from collections.abc import Callable, Mapping
from typing import Any

from lightship import _codec
from lightship.torch import _pieces
from lightship.torch._layout import Layout
from lightship.torch._pieces import Piece

# Trainers of the first release refuse a heal with a name that they do not know, but ignore further
# keys in this piece. So the optional pieces travel inside it.
_CARRIER = "model_local"


class TrainingState:
    """Everything that an update changes, by name. Heals and checkpoints carry the same pieces."""

    def __init__(
        self, register_for_heals: Callable[..., None], progress: Piece, layout: Layout
    ) -> None:
        """`register_for_heals` is the plain Manager's `register_state`."""
        self._register_for_heals = register_for_heals
        self._pieces: dict[str, Piece] = {}
        self._optional: dict[str, Piece] = {}
        self._healed: dict[str, Piece] = {}
        # The step and the batches used so far. A heal carries these by itself.
        self.progress = progress
        # Which rank holds what, for checkpoints.
        self.layout = layout
        # Whether optional pieces hold work since the last commit, as in DiLoCo's open window.
        self.is_past_commit: Callable[[], bool] = lambda: False

    @property
    def pieces(self) -> Mapping[str, Piece]:
        """All that has been registered, in that order."""
        return self._pieces

    @property
    def optional(self) -> Mapping[str, Piece]:
        """Lightship's own pieces, which load after the others. A checkpoint may lack them."""
        return self._optional

    def add_optional(self, name: str, piece: Piece, *, healed: bool) -> None:
        """Adds a piece that checkpoints carry, and with `healed` heals too. It is not audited.

        In a heal from a trainer of the first release, its `load` gets None. None in a checkpoint
        counts as no piece.
        """
        name = f"lightship.{name}"
        self._optional[name] = piece._replace(load=lambda saved: saved is None or piece.load(saved))
        if healed:
            self._healed[name] = piece

    def register(
        self,
        name: str,
        array: object = None,
        *,
        save: Callable[[], object] | None = None,
        load: Callable[[Any], object] | None = None,
        replicated: bool = True,
        frozen: bool = False,
    ) -> None:
        """Adds a piece, such as a framework's own counters, as `Manager.register_state` does.

        Call it between steps. If it raises, nothing has been added.
        """
        saver, loader = save, load
        if name == _CARRIER and save and load:
            saver, loader = self._with_optional(Piece(save, load))
        self._register_for_heals(
            name, array, save=saver, load=loader, replicated=replicated, frozen=frozen
        )
        piece = Piece(save, load) if save and load else _pieces.of_array(name, array)
        self._pieces[name] = piece._replace(replicated=replicated)

    def check(self) -> None:
        """Raises StateError if some piece cannot be encoded."""
        for name, piece in self._pieces.items():
            _codec.encode(piece.save(), name)

    def _with_optional(self, carrier: Piece) -> tuple[Callable[[], Any], Callable[[Any], None]]:
        def save() -> dict[str, Any]:
            return {**carrier.save(), **{n: piece.save() for n, piece in self._healed.items()}}

        def load(saved: dict[str, Any]) -> None:
            optional = {name: saved.pop(name, None) for name in self._healed}
            carrier.load(saved)
            for name, value in optional.items():
                self._healed[name].load(value)

        return save, load
