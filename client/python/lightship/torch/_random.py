"""Randomness that follows from a seed and a batch index, whichever replica has the batch."""

import hashlib
from collections.abc import Callable

import torch

from lightship import _gpu

_ROUNDS = 6
_MASK = 2**64 - 1


def derive(*parts: int | str) -> int:
    """Hashes `parts` to a 64-bit seed."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big")


def seed_torch(*parts: int | str) -> None:
    if torch.accelerator.current_accelerator() is None:
        # torch.manual_seed records a stack trace for every kind of device that is not in use.
        torch.default_generator.manual_seed(derive(*parts))
    else:
        torch.manual_seed(derive(*parts))


def remember() -> Callable[[], None]:
    """Returns a function that puts torch's generators back as they are now."""
    device = _gpu.own_device()
    generators = [torch.default_generator]
    if device.index is not None:
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]

    def restore() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    return restore


def shuffled(position: int, length: int, key: int) -> int:
    """The element at `position` of the permutation of range(length) that `key` picks.

    A Feistel network needs no table, and gives the same order under every release of PyTorch.
    """
    half = max(2, ((length - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left, right = position >> half, position & low
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_scramble(key + right * _ROUNDS + turn) & low)
        position = left << half | right
        if position < length:
            return position


def _scramble(bits: int) -> int:
    """SplitMix64's finalizer."""
    bits &= _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31
