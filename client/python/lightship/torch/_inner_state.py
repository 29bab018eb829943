"""What DiLoCo's inner steps change besides the weights: the inner optimizers, and `state`."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightship import _codec, _mailbox
from lightship._errors import LightshipError, StateError
from lightship.torch import _pieces
from lightship.torch._copies import copied, owned
from lightship.torch._model import Model
from lightship.torch._pieces import Piece

# For each optimizer, the names of the parameters in each of its groups, if they all have names.
Groups = Mapping[str, list[list[str]] | None]


class InnerState:
    """Serves this state in two forms: as a joiner needs it, and whole.

    A joiner gets `state` and the optimizers' settings as they were when the window began, since its
    donor may be retrying at the end of a window that the joiner must do from the start.
    """

    def __init__(
        self, model: Model, optimizers: Sequence[Optimizer], state: Mapping[str, object]
    ) -> None:
        self._model = model
        self._optimizers = {f"inner_optimizer{i or ''}": each for i, each in enumerate(optimizers)}
        self._state = _pieces.of_user_state(state)
        self._settings = {n: _pieces.of_settings(each) for n, each in self._optimizers.items()}
        self._at_window_start: dict[str, Any] = {}
        self._awaiting_groups: dict[str, Any] = {}
        self._hooks: list[RemovableHandle] = []
        self._warned: set[str] = set()
        # An optimizer has stepped since this was last cleared.
        self.stepped = False

    def watch(self) -> None:
        def note_step(*_: object) -> None:
            self.stepped = True

        self._hooks = [o.register_step_post_hook(note_step) for o in self._optimizers.values()]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def pieces(self) -> list[dict[str, Piece]]:
        """The pieces to register, which give a joiner's form."""

        def save(name: str, piece: Piece) -> Any:
            return self._at_window_start[name] if self._at_window_start else piece.save()

        def load(name: str, piece: Piece, saved: Any) -> None:
            self.leave_window()
            if name in self._optimizers and len(saved) != len(self._optimizers[name].param_groups):
                self._awaiting_groups[name] = owned(saved)
            else:
                piece.load(saved)

        return [
            {n: Piece(partial(save, n, p), partial(load, n, p), False) for n, p in some.items()}
            for some in (*self._state, self._settings)
        ]

    def enter_window(self) -> None:
        if not self._at_window_start:
            pieces = {**self._user_pieces(), **self._settings}
            self._at_window_start = {n: copied(p.save()) for n, p in pieces.items()}

    def leave_window(self) -> None:
        self._at_window_start = {}

    def groups(self) -> Groups:
        def of(optimizer: Optimizer) -> list[list[str]] | None:
            try:
                return self._model.groups_of(optimizer)
            except LightshipError:
                return None

        return {name: of(optimizer) for name, optimizer in self._optimizers.items()}

    def regroup(self, groups: Groups) -> None:
        """Catches up with any add_param_group, whose settings have been loaded already."""
        parameters = self._model.parameters
        while self._awaiting_groups:
            name, settings = self._awaiting_groups.popitem()
            optimizer, names = self._optimizers[name], (groups.get(name) or [])[: len(settings)]
            if len(names) < len(settings) or any(n not in parameters for g in names for n in g):
                raise StateError(
                    f"{name!r} has {len(optimizer.param_groups)} parameter group(s) here, but "
                    f"{len(settings)} in the state to be loaded; make it with the same groups"
                )
            optimizer.param_groups = [{"params": [parameters[n] for n in g]} for g in names]
            kept = {id(p) for group in optimizer.param_groups for p in group["params"]}
            for parameter in [p for p in optimizer.state if id(p) not in kept]:
                del optimizer.state[parameter]
            self._settings[name].load(settings)

    def save_state(self) -> dict[str, Any]:
        """`state` as it is now."""
        return {name: piece.save() for name, piece in self._user_pieces().items()}

    def load_state(self, saved: Mapping[str, Any]) -> None:
        for name, piece in self._user_pieces().items():
            piece.load(saved[name])

    def save_optimizers(self) -> dict[str, Any]:
        """The optimizers as they are now. One that cannot be encoded is left out, with a warning.

        To fail would leave the job with no checkpoint at all, and no successor.
        """
        saved: dict[str, Any] = {}
        for name, optimizer in self._optimizers.items():
            try:
                whole = _pieces.of_optimizer(optimizer, self._model).save()
                _codec.encode(whole, name)
            except LightshipError as error:
                self._warn(f"{error}. Until then it is not saved, and a resume starts it afresh")
            else:
                saved[name] = {"class": type(optimizer).__name__, "whole": whole}
        return saved

    def load_optimizers(self, saved: Mapping[str, Any], *, keep_settings: bool) -> None:
        for name, optimizer in self._optimizers.items():
            kind = type(optimizer).__name__
            if name not in saved or saved[name]["class"] != kind:
                self._warn(f"{name!r} starts afresh, since no {kind} state was saved for it")
                continue
            whole, settings = saved[name]["whole"], self._settings[name].save()
            if keep_settings and len(whole["param_groups"]) != len(optimizer.param_groups):
                continue
            _pieces.of_optimizer(optimizer, self._model).load(whole)
            if keep_settings:
                self._settings[name].load(settings)

    def _user_pieces(self) -> dict[str, Piece]:
        return {name: piece for some in self._state for name, piece in some.items()}

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            _mailbox.log(logging.WARNING, text)
