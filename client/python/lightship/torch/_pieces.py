"""Modules, optimizers and the like as the save and load callbacks of a heal or a checkpoint.

Saving returns live tensors and runs no collective. Equal state saves as equal values.
"""

import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightship._codec import Bare
from lightship._codec_tensors import inner_tensors, is_wrapper
from lightship._errors import StateError, UsageError
from lightship._state import Traits
from lightship.torch import _private
from lightship.torch._buffers import Buffers
from lightship.torch._copies import map_tensors, owned
from lightship.torch._model import Model
from lightship.torch._shards import local, region

_INDICES = re.compile(r"(/[\d,]+)+$")
_OPTIMIZER_STATE = re.compile(r"state/(\d+)/")


class Piece(NamedTuple):
    """One named part of the state, as the arguments of `Manager.register_state`."""

    save: Callable[[], Any]
    load: Callable[[Any], object]
    replicated: bool = True
    traits: Traits = Traits()


def of_tensors(tensors: Callable[[], Mapping[str, torch.Tensor]]) -> Piece:
    """A piece for named tensors. Loading in place keeps weights tied and optimizers attached.

    Each keeps its own strides, device and class.
    """

    def load(theirs: Mapping[str, torch.Tensor]) -> None:
        ours = _unwrapped(tensors())
        for name in (*ours, *theirs):
            here, there = _describe(ours.get(name)), _describe(theirs.get(name))
            if here != there:
                raise StateError(
                    f"{name!r} is {here} here, but {there} in the state to be loaded; build the "
                    "same model on every replica"
                )
        for name, tensor in ours.items():
            target, source = local(tensor), local(theirs[name])
            if _memory(target) != _memory(source):
                target.copy_(source)

    return Piece(
        lambda: Bare(_unwrapped(tensors())),
        load,
        traits=Traits(loads_in_place=True, loads_only_itself=True),
    )


def parameter_traits(model: Model, *, optimized: bool) -> Traits:
    """For a piece of tensors that have the names of a model's parameters.

    Only an `optimized` model names them for a rolling heal. Any other, such as an average of the
    weights, then comes last, when what it is computed from has arrived.
    """

    def describe(path: str) -> tuple[bool, str]:
        # After the name come the codec's indices, or first the names inside a tensor subclass.
        name = _INDICES.sub("", path)
        while name and name not in model.parameters:
            name = name.rpartition(".")[0]
        return bool(name) and not model.parameters[name].requires_grad, name if optimized else ""

    return Traits(loads_in_place=True, loads_only_itself=True, describer=lambda: describe)


def of_array(name: str, array: Any) -> Piece:
    """A piece for anything that Manager.register_state takes as an array."""
    return of_tensors(lambda: {name: _view(array)})


def of_model(name: str, model: Model, buffers: Buffers | None = None) -> dict[str, Piece]:
    """Two pieces: the parameters, and what may differ between replicas, such as buffers.

    The model that the optimizers train comes with its `buffers`.
    """
    rest = buffers or Buffers(model)

    def parameters() -> Mapping[str, torch.Tensor]:
        model.refresh()
        return model.parameters

    def save_rest() -> dict[str, object]:
        model.refresh()
        return {**rest.save(), "trainable": model.trainable(), "on_gpu": model.on_gpu}

    def load_rest(saved: Mapping[str, Any]) -> None:
        model.refresh()
        rest.load(saved)
        model.loaded_from_gpu = saved.get("on_gpu", False)
        # A joiner may have missed the step in which a layer was frozen or unfrozen.
        trainable = set(saved["trainable"])
        for key, parameter in model.parameters.items():
            parameter.requires_grad_(key in trainable)

    return {
        name: of_tensors(parameters)._replace(
            traits=parameter_traits(model, optimized=buffers is not None)
        ),
        f"{name}_local": Piece(save_rest, load_rest, replicated=False),
    }


class _Indices(list[int]):
    """A group's parameters, in which load_state_dict looks for one at every tensor that it loads.

    With a plain list, that takes time in proportion to the square of their number.
    """

    @cached_property
    def _members(self) -> frozenset[int]:
        return frozenset(self)

    def __contains__(self, index: object) -> bool:
        return index in self._members


def of_optimizer(optimizer: Optimizer, model: Model) -> Piece:
    _private.separate_learning_rates(optimizer)

    def save() -> dict[str, Any]:
        saved = optimizer.state_dict()
        # Merely looking at optimizer.state[p], say for a log, makes an empty entry.
        state = {index: entry for index, entry in saved["state"].items() if entry}
        return {**saved, "state": state, "names": model.groups_of(optimizer)}

    def load(saved: dict[str, Any]) -> None:
        # A rolling heal hands back the state that it has written in place, which needs no copy.
        held = [value for entry in optimizer.state.values() for value in entry.values()]
        live = {_memory(local(value)): value for value in held if _has_memory(value)}
        saved = map_tensors(
            saved,
            lambda new: (
                live[key]
                if _has_memory(new) and (key := _memory(local(new))) in live
                else owned(new)
            ),
        )
        names = saved.pop("names")
        _regroup(optimizer, model, names)
        for group in saved["param_groups"]:
            group["params"] = _Indices(group["params"])
        optimizer.load_state_dict(saved)
        _undo_conversions(optimizer, saved, keep_devices=model.loaded_from_gpu)

    def describer() -> Callable[[str], tuple[bool, str]]:
        names = [name for group in model.groups_of(optimizer) for name in group]

        def describe(path: str) -> tuple[bool, str]:
            index = int(found[1]) if (found := _OPTIMIZER_STATE.match(path)) else len(names)
            return False, names[index] if index < len(names) else ""

        return describe

    return Piece(save, load, traits=Traits(loads_only_itself=True, describer=describer))


def of_settings(optimizer: Optimizer) -> Piece:
    """An optimizer's learning rates and the like, without what it has accumulated."""
    _private.separate_learning_rates(optimizer)

    def save() -> list[dict[str, object]]:
        return [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]

    def load(groups: list[dict[str, object]]) -> None:
        for ours, theirs in zip(optimizer.param_groups, owned(groups), strict=True):
            ours.update(theirs)

    return Piece(save, load, replicated=False)


def of_user_state(state: Mapping[str, object]) -> list[dict[str, Piece]]:
    if not isinstance(state, Mapping):
        raise UsageError('state must be a dict of names, such as {"scheduler": scheduler}')
    return [_of_value(name, value) for name, value in state.items()]


def _of_value(name: str, value: Any) -> dict[str, Piece]:
    if isinstance(value, nn.Module):
        return of_model(name, Model(value))
    if isinstance(value, torch.Tensor):
        return {name: of_array(name, value)}
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        raise UsageError(
            f"state {name!r} is a {type(value).__name__}, which cannot be loaded in place; give a "
            "tensor or an object with state_dict() and load_state_dict(), or use "
            "register_state(name, save=, load=)"
        )
    return {name: Piece(value.state_dict, lambda saved: value.load_state_dict(owned(saved)))}


def _view(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    if hasattr(array, "__dlpack__"):
        return torch.utils.dlpack.from_dlpack(array)
    return torch.frombuffer(array, dtype=torch.uint8)


def _has_memory(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return not is_wrapper(local(value)) and local(value).numel() > 0


def _memory(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for two tensors that are the same view of the same memory."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _describe(tensor: torch.Tensor | None) -> str:
    if tensor is None:
        return "missing"
    whole, shard = tuple(tensor.shape), tuple(local(tensor).shape)
    if shard == whole:
        return f"{tensor.dtype} {whole}"
    place = f" at {block.offsets}" if all(shard) and (block := region(tensor)) else ""
    return f"{tensor.dtype} {whole} with the shard {shard}{place}"


def _regroup(optimizer: Optimizer, model: Model, names: list[list[str]]) -> None:
    """Catches up with any add_param_group that this replica was not there for."""
    if names == model.groups_of(optimizer):
        return
    if unknown := [name for group in names for name in group if name not in model.parameters]:
        raise StateError(f"the optimizer to be loaded has {unknown[0]!r}, which this model lacks")
    optimizer.param_groups = [{"params": [model.parameters[n] for n in group]} for group in names]


def _undo_conversions(optimizer: Optimizer, saved: dict[str, Any], *, keep_devices: bool) -> None:
    """Restores the state that load_state_dict has given its parameter's dtype and device.

    That also garbles strings. The devices of state that was saved without a GPU mean nothing here.
    """
    for ours, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(ours["params"], theirs["params"], strict=True):
            for key, value in saved["state"].get(index, {}).items():
                loaded = optimizer.state[parameter].get(key)
                if torch.is_tensor(value) and torch.is_tensor(loaded):
                    value = value if keep_devices else _moved(value, loaded.device)
                    value = _laid_out_as(parameter, value) if ours.get("fused") else value
                elif type(value) is not type(loaded):
                    continue  # The optimizer has converted this on purpose.
                elif not keep_devices:
                    value = map_tensors(value, partial(_moved, device=parameter.device))
                optimizer.state[parameter][key] = value


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor if tensor.device == device else tensor.to(device)


def _laid_out_as(parameter: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    """Fused kernels pair a parameter's elements with its state's in the order of their memory.

    The first release saved no strides, and the model may have another memory format now.
    """
    if type(state) is not torch.Tensor or state.shape != parameter.shape:
        return state
    if state.stride() == parameter.stride():
        return state
    return torch.empty_like(parameter, dtype=state.dtype, device=state.device).copy_(state)


def _unwrapped(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Replaces each tensor of a wrapper class, such as a quantized weight, by those inside it."""
    plain: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        if is_wrapper(tensor) and not isinstance(tensor, DTensor):
            plain |= _unwrapped({f"{name}.{n}": t for n, t in inner_tensors(tensor).items()})
        else:
            plain[name] = tensor
    return plain
