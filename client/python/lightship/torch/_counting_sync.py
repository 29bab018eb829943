"""The weight of a step in which some batch indices have no samples."""

import array
from collections.abc import Mapping

from lightship._collectives import Group
from lightship.torch._carrying_sync import CarryingSync


class CountingSync(CarryingSync):
    """A GradientSync whose default weight can be a count of batches, in place of their indices."""

    _counted = 0, 0  # An attempt, and its batches.
    _lacking_in = 0  # The last attempt in which a reader may have lacked batches.
    _weighed_in = 0  # The last attempt in which `add_weight` was called.

    def count(self, batches: int, *, may_lack: bool) -> None:
        """Says that at least so many batches are computed in this attempt, alike on all ranks.

        The count is the weight only if some reader `may_lack` batches. That one must call this in
        every attempt, since a count hides the default weight of a kept attempt.
        """
        attempt = self._session.native.attempt()
        self._counted = max(self._counted, (attempt, batches))
        if may_lack:
            self._lacking_in = attempt

    def add_weight(self, weight: object) -> None:
        super().add_weight(weight)
        self._weighed_in = self._session.native.attempt()

    def commit(self, arrays: Mapping[str, object] | None = None) -> bool:
        attempt, batches = self._counted
        if attempt and attempt == self._lacking_in == self._session.native.attempt():
            ranks = Group(self._manager, "replica")
            weighed = array.array("q", [self._weighed_in == attempt])
            if ranks.size > 1:
                # If this fails, it refuses the step, and the weight no longer matters.
                ranks.submit("allreduce", weighed, op="max").work.wait()
            if not weighed[0] and ranks.rank == 0:
                super().add_weight(batches)
        return super().commit(arrays)
