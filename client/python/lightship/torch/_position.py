"""The position of the step interface."""

from typing import cast

from lightship._manager import Manager, Outcome


class Position:
    """Where a rank is in its job. The properties mean what a Manager's do.

    Each is read from the Manager when it is asked for, so a subclass's override of one runs only
    where its value is needed.
    """

    def __init__(self, manager: Manager) -> None:
        self._manager = manager

    @property
    def attempt(self) -> int:
        """A number that no other attempt of this rank has, or 0 between steps."""
        return self._manager.__lightship_session__().native.attempt()

    @property
    def in_step(self) -> bool:
        return self.attempt != 0

    @property
    def step(self) -> int:
        return self._manager.step

    @property
    def committed_step(self) -> int | None:
        return self._manager.__lightship_session__().native.committed_step()

    @property
    def stranded(self) -> bool:
        """Whether this rank is out of the job, and cannot count on a primary to save the state.

        That is so after a final error, after a drain that no lighthouse heard of, and after one
        that came with an abort or during the wait for a quorum, when the primary may be dead.
        """
        return self._manager.__lightship_session__().native.stranded()

    @property
    def unused_batches(self) -> tuple[list[int], int]:
        """The indices that no commit has used: those in the list, and all from the number on."""
        return self._manager.__lightship_session__().native.unused_batches()

    @property
    def share(self) -> list[int]:
        """All of this replica's indices in the step, with any whose gradients have been kept."""
        return self._manager.__lightship_session__().native.batches()

    @property
    def epoch(self) -> int:
        return self._manager.__lightship_session__().native.epoch()

    @property
    def outcome(self) -> Outcome | None:
        """Reading it here does not count as the program having noticed a drain."""
        if type(self._manager).outcome is not Manager.outcome:
            return self._manager.outcome
        return cast(Outcome | None, self._manager.__lightship_session__().native.peek_outcome())

    @property
    def replica(self) -> str:
        return self._manager.replica

    @property
    def rank(self) -> int:
        return self._manager.rank

    @property
    def ranks_per_replica(self) -> int:
        return self._manager.ranks_per_replica

    @property
    def num_participants(self) -> int:
        return self._manager.num_participants

    @property
    def is_primary(self) -> bool:
        return self._manager.is_primary
