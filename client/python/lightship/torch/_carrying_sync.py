"""Lets a step commit a few bytes from each replica together with its gradients.

A collective of our own would not do. If it ran in the step, a peer's death would fail it, and the
survivors would have to compute their batches again. If it ran after the commit, a death could leave
them without what was committed. Numbers that travel as a gradient are kept through a retry, and
count if and only if the step does.
"""

from collections.abc import Iterable, Mapping

import torch

from lightship._gradients import Gradient, GradientSync


class CarryingSync(GradientSync):
    """A GradientSync with *cargo*: tables in which each row is filled by at most one replica.

    The bytes travel in fours, as float64. A row starts with a 1, by which it is scaled back after
    any sum or average, even if it was both kept from a refused attempt and sent anew.
    """

    _own: tuple[Gradient, ...] = ()
    _cargo: Mapping[str, torch.Tensor] = {}

    def set_gradients(self, gradients: Iterable[Gradient]) -> None:
        self._own = tuple(gradients)
        cargo = (Gradient(name, table.numel(), "float64") for name, table in self._cargo.items())
        super().set_gradients([*self._own, *cargo])

    @property
    def sending(self) -> bool:
        """Whether this attempt has declared a gradient, after which no room can be made."""
        current = self._current()
        return bool(current.loans or current.spare)

    def make_room(self, shapes: Mapping[str, tuple[int, int]]) -> None:
        """Sets each table's rows and bytes in a row, alike on all replicas, before any backward.

        The bytes are a multiple of 4. No parameter can have a name that starts with a dot.
        """
        wanted = {f".{name}": (rows, 1 + size // 4) for name, (rows, size) in shapes.items()}
        if wanted != {name: table.shape for name, table in self._cargo.items()}:
            self._cargo = {
                name: torch.zeros(wanted[name], dtype=torch.float64, device="cpu")
                for name in sorted(wanted)
            }
            self.set_gradients(self._own)

    def put(self, name: str, slots: list[int], rows: torch.Tensor) -> None:
        """Sets this replica's rows for the next `commit`. They are uint8."""
        table = self._cargo[f".{name}"].zero_()
        if slots:
            table[slots, 0] = 1
            table[slots, 1:] = rows.view(torch.int32).double()

    def commit(self, arrays: Mapping[str, object] | None = None) -> bool:
        return super().commit({**(arrays or {}), **self._cargo})

    def take(self, name: str) -> dict[int, bytes]:
        """After a true `commit`: the rows that were filled, by any replica."""
        table = self._cargo[f".{name}"]
        slots = table[:, 0].nonzero().flatten()
        size = 4 * (table.shape[1] - 1)
        if not len(slots):
            return {}
        memory = bytearray(len(slots) * size)
        words = (table[slots, 1:] / table[slots, :1]).round_()
        torch.frombuffer(memory, dtype=torch.int32).copy_(words.flatten())
        return {s: bytes(memory[n * size : (n + 1) * size]) for n, s in enumerate(slots.tolist())}
