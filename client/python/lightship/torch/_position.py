"""The position of the step interface."""

from typing import NamedTuple

from lightship._manager import Outcome


class Position(NamedTuple):
    """Where a rank was in its job at one moment. The fields mean what a Manager's do."""

    step: int
    attempt: int  # No other attempt of this rank has the same number. 0 between steps.
    epoch: int
    outcome: Outcome | None
    replica: str
    rank: int
    ranks_per_replica: int
    num_participants: int
    is_primary: bool  # The primary can change at every step.

    @property
    def in_step(self) -> bool:
        return self.attempt != 0
