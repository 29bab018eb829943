"""A commit that begins before the caller needs its verdict."""

from collections.abc import Mapping
from functools import partial

from lightship import _gpu
from lightship._gradients import GradientSync
from lightship.torch._counting_sync import CountingSync


class OverlappingSync(CountingSync):
    """A GradientSync that can vote, and retry, in the background."""

    def vote_in_background(self) -> None:
        """Starts the commit, whose verdict `commit` then waits for.

        Every gradient must be ready or unused, the weight must have been added, and there must be
        no cargo.
        """
        if self._current().mistake is None:
            self._session.start_vote(partial(self._native.commit, _gpu.own_stream()))

    def commit(self, arrays: Mapping[str, object] | None = None) -> bool:
        return GradientSync.commit(self) if self._session.vote else super().commit(arrays)
