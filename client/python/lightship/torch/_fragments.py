"""Divides a model's parameters into the fragments that DiLoCo synchronises in turn."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import nn

from lightship import _options
from lightship._errors import UsageError
from lightship.torch._model import Model

Fragment = nn.Module | torch.Tensor | Iterable[nn.Module | torch.Tensor]
Fragments = int | Sequence[Fragment] | nn.ModuleList


def split(model: Model, shared: Collection[str], fragments: Fragments) -> list[list[str]]:
    """Returns each fragment's parameter names. Every name in `shared` is in exactly one."""
    names = [name for name in model.parameters if name in shared]
    if not isinstance(fragments, Iterable):
        return _evenly(model, names, _options.integer("fragments", fragments))
    given = [{model.name_of(p) for p in _parameters(fragment)} for fragment in fragments]
    uses = Counter(name for fragment in given for name in fragment)
    for name in names:
        if uses[name] != 1:
            raise UsageError(f"parameter {name!r} is in {uses[name]} fragments; put it in one")
    return [[name for name in names if name in fragment] for fragment in given]


def _parameters(fragment: Fragment) -> list[torch.Tensor]:
    if isinstance(fragment, torch.Tensor):
        return [fragment]
    if isinstance(fragment, nn.Module):
        return list(fragment.parameters())
    if isinstance(fragment, str) or not isinstance(fragment, Iterable):
        raise UsageError(f"a fragment is {fragment!r}; it must be modules or parameters")
    return [parameter for part in fragment for parameter in _parameters(part)]


def _evenly(model: Model, names: list[str], count: int) -> list[list[str]]:
    """Deals out the parameters, largest first, each to the smallest fragment so far."""
    if not 1 <= count <= len(names):
        raise UsageError(
            f"fragments is {count}; it must be from 1 to {len(names)}, the number of parameters"
        )
    fragments: list[list[str]] = [[] for _ in range(count)]
    sizes = [0] * count
    for name in sorted(names, key=lambda name: -model.parameters[name].numel()):
        lightest = sizes.index(min(sizes))
        fragments[lightest].append(name)
        sizes[lightest] += model.parameters[name].numel()
    return fragments
