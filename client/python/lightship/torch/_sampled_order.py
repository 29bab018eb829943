"""The order that a program's own sampler gives each pass."""

import array
import hashlib
from collections.abc import Iterable, Sized
from typing import Any

import torch

from lightship._errors import UsageError
from lightship.torch import _random

# A step reads in one pass or two, and its workers may be in the next.
_KEPT_PASSES = 3


class SampledOrder:
    """Draws each pass once, under a seed that follows from its number, so that replicas agree."""

    def __init__(self, sampler: Any, dataset: Sized, seed: int) -> None:
        if getattr(sampler, "num_replicas", 1) != 1:
            raise UsageError(
                f"this {type(sampler).__name__} has only one replica's part of the data; pass a "
                "sampler over all of it, which the job divides by itself"
            )
        self._sampler = sampler
        self._dataset = dataset
        self._seed = seed
        self._passes: dict[int, tuple[array.array[int], str]] = {}

    @staticmethod
    def check(sampler: object) -> None:
        if not (isinstance(sampler, Sized) and isinstance(sampler, Iterable) and len(sampler)):
            raise UsageError(
                "sampler must have a len() above 0, and yield that many indices in each pass; "
                f"this {type(sampler).__name__} does not"
            )

    @property
    def bound(self) -> int:
        """All the indices are below this."""
        return len(self._dataset)

    def at(self, place: int) -> int:
        """The sample at a place in the run of passes."""
        number, place = divmod(place, len(self._sampler))
        return self._pass(number)[0][place]

    def digest(self, number: int) -> str:
        """For the votes to compare, in case the sampler has randomness that is not torch's."""
        return self._pass(number)[1]

    def _pass(self, number: int) -> "tuple[array.array[int], str]":
        found = self._passes.pop(number, None)
        if found is None or len(found[0]) != len(self._sampler):
            indices = self._draw(number)
            found = indices, hashlib.blake2b(indices, digest_size=4).hexdigest()
        self._passes = dict([*self._passes.items(), (number, found)][-_KEPT_PASSES:])
        return found

    def _draw(self, number: int) -> "array.array[int]":
        sampler, restore = self._sampler, _random.remember()
        try:
            _random.seed_torch(self._seed, "sampler", number)
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(_random.derive(self._seed, "sampler", number))
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)
            drawn = list(sampler)
        finally:
            restore()
        try:
            indices = array.array("q", drawn)
        except (TypeError, OverflowError) as error:
            raise UsageError(f"sampler must yield single indices: {error}") from None
        if len(indices) != len(sampler):
            raise UsageError(
                f"the sampler has the length {len(sampler)}, but gave {len(indices)} indices for "
                f"pass {number}; all passes must have that length"
            )
        if not 0 <= min(indices) <= max(indices) < self.bound:
            raise UsageError(
                f"the sampler gave indices from {min(indices)} to {max(indices)}, for a dataset of "
                f"length {self.bound}"
            )
        return indices
