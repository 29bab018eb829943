"""Copies of saved state. copy.deepcopy fails on some tensor subclasses, and inside a graph."""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightship._codec import Bare
from lightship._codec_tensors import inner_tensors, is_wrapper, rewrapped
from lightship.torch import _private
from lightship.torch._shards import local


def copied(value: Any) -> Any:
    """A copy that shares no memory with `value`."""
    return map_tensors(value, _clone)


def owned(value: Any) -> Any:
    """Decoded state in a form that may be kept, without keeping all the memory that it came in.

    Tensors that the codec has put on a GPU have memory of their own already.
    """
    return map_tensors(value, lambda tensor: tensor if local(tensor).is_cuda else _clone(tensor))


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A deep copy of `value`, with the result of `change` in place of each tensor."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) is Bare:
        return Bare(map_tensors(value.value, change))
    if type(value) in (list, tuple):
        return type(value)(map_tensors(item, change) for item in value)
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = map_tensors(item, change)
        return mapped
    return copy.deepcopy(value)


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        return _private.with_shard(tensor, _clone(local(tensor)))
    if is_wrapper(tensor):
        return cast(torch.Tensor, rewrapped(tensor, copied(inner_tensors(tensor))))
    clone = tensor.detach().clone()
    if type(tensor) is not torch.Tensor:
        clone = clone.as_subclass(type(tensor))
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        vars(clone).update(copied(vars(tensor)))
    return clone.requires_grad_(tensor.requires_grad and tensor.is_leaf)
