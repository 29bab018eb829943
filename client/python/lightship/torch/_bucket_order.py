"""The order in which gradients fill the buckets."""

import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightship._gradients import Gradient

# No parameter can have a name that starts with a dot.
_POSITIONS = ".order of the gradients"


class BucketOrder:
    """Learns in which order the backward pass makes gradients ready. All replicas learn the same.

    While there is no order for the trainable parameters, each step reduces one more gradient, which
    holds the position that each had here. A commit gives every replica the same mean to sort by.
    """

    def __init__(self, bucket_bytes: int) -> None:
        self._bucket_bytes = bucket_bytes
        # None in a job whose state came from a trainer of the first release, which cannot learn.
        self._learned: list[str] | None = []
        self._learning: list[str] = []
        self._ready: dict[str, None] = {}
        self._positions = array.array("d")

    def layout(self, gradients: Sequence[Gradient]) -> list[Gradient]:
        """The list for GradientSync, from the gradients in the order of their parameters."""
        by_name = {gradient.name: gradient for gradient in reversed(gradients)}
        self._learning = []
        size = sum(each.numel * int(each.dtype[-2:]) // 8 for each in gradients)
        if self._learned is None or size <= self._bucket_bytes:
            return list(by_name.values())
        if by_name.keys() == set(self._learned):
            return [by_name[name] for name in self._learned]
        self._learning = list(by_name)
        return [*by_name.values(), Gradient(_POSITIONS, len(by_name), "float64")]

    def begin(self) -> None:
        self._ready = {}

    def on_gradient(self, name: str) -> None:
        """A gradient is ready when the backward pass has added to it for the last time."""
        if self._learning:
            self._ready.pop(name, None)
            self._ready[name] = None

    def proposal(self) -> dict[str, object]:
        """What to reduce beside the gradients. Those that the pass did not reach go last."""
        if not (self._learning and self._ready):
            return {}
        place = {name: i for i, name in enumerate(self._ready | dict.fromkeys(self._learning))}
        self._positions = array.array("d", [place[name] for name in self._learning])
        return {_POSITIONS: self._positions}

    def learn(self, received: Mapping[str, Any], used: Callable[[str], bool]) -> bool:
        """After a commit: takes the mean of the proposals. Returns whether there was any."""
        if not (self._learning and used(_POSITIONS)):
            return False
        if _POSITIONS in received:
            self._positions = array.array("d", bytes(received[_POSITIONS]))
        mean = dict(zip(self._learning, self._positions, strict=True))
        self._learned = sorted(self._learning, key=mean.__getitem__)
        return True

    def save(self) -> list[str] | None:
        return self._learned

    def load(self, learned: list[str] | None) -> None:
        self._learned = learned
