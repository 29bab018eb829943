"""The codec's extensions for PyTorch's types. Only decoding one of them imports torch.

A tensor's elements travel in row-major order, or in that of its memory. Its strides, device and
class travel beside them, unless they are the usual ones. A DTensor needs its mesh, so
lightship.torch adds that type.
"""

import importlib
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from lightship import _gpu
from lightship._arrays import is_tensor
from lightship._codec import Bare, Extension, Raw, register
from lightship._codec_arrays import check_size, is_exactly

# For each sparse layout, the methods that return its indices.
_SPARSE_INDICES = {
    "sparse_coo": ("indices",),
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}


def is_wrapper(value: object) -> bool:
    """Whether `value` is of a tensor subclass that lists the tensors in which its data is."""
    return is_tensor(value) and hasattr(type(value), "__tensor_flatten__")


def inner_tensors(wrapper: Any) -> dict[str, Any]:
    return {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}


def rewrapped(wrapper: Any, inner: dict[str, Any]) -> Any:
    """A tensor like `wrapper` around other inner tensors."""
    context = wrapper.__tensor_flatten__()[1]
    return type(wrapper).__tensor_unflatten__(inner, context, wrapper.shape, wrapper.stride())


def _torch() -> Any:
    return sys.modules.get("torch") or importlib.import_module("torch")


def _short_name(value: object) -> str:
    return str(value).removeprefix("torch.")


def _decode_dtype(name: str) -> Any:
    dtype = vars(_torch()).get(name)
    if not isinstance(dtype, _torch().dtype):
        raise ValueError(f"this PyTorch has no dtype {name!r}")
    return dtype


def _decode_device(kind: str) -> Any:
    return _gpu.own_device() if kind == "cuda" else _torch().device(kind)


def _encode_elements(tensor: Any) -> object:
    torch = sys.modules["torch"]
    flat = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg().contiguous()
    # A tensor of one element is contiguous with any stride, which view() refuses.
    flat = flat.as_strided((flat.numel(),), (1,))
    return tensor.dtype, tuple(tensor.shape), Raw(flat.view(torch.uint8))


def _is_opaque(value: Any) -> bool:
    if not is_tensor(value):
        return False
    own_dispatch = type(value).__torch_dispatch__ is not _torch().Tensor.__torch_dispatch__
    return own_dispatch or value.is_quantized or value.is_nested or value.is_mkldnn


def _refuse_opaque(tensor: Any) -> NoReturn:
    raise ValueError(
        f"this {_class_name(type(tensor))} is quantized or nested, or of a subclass that does not "
        "say where its data is; save plain tensors, or give the class __tensor_flatten__"
    )


def _decode_elements(parts: Any) -> Any:
    dtype, shape, raw = parts
    check_size(shape, dtype.itemsize, raw)
    if raw.memory.nbytes == 0:
        return _torch().empty(shape, dtype=dtype, device="cpu")
    if is_tensor(raw.memory):
        return raw.memory.view(dtype).reshape(shape)
    return _torch().frombuffer(raw.memory, dtype=dtype).reshape(shape)


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill a block of memory, with no gap and no overlap."""
    filled = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length != 1 and stride != filled:
            return False
        filled *= length
    return True


def _is_permuted(value: Any) -> bool:
    """Whether a tensor fills its memory in another order than row-major, as with channels_last."""
    if not is_tensor(value) or value.layout != _torch().strided or value.is_contiguous():
        return False
    return _is_dense(value.shape, value.stride())


def _encode_permuted(tensor: Any) -> object:
    order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
    # As a key, the order is in the buffer's path. So no heal pairs it with one in another order.
    return {",".join(map(str, order)): Bare(tensor.detach().permute(order))}


def _decode_permuted(parts: Any) -> Any:
    ((order, tensor),) = parts.items()
    return tensor.movedim(tuple(range(tensor.dim())), tuple(map(int, order.split(","))))


def _unusual_strides(tensor: Any) -> tuple[int, ...] | None:
    """None for row-major order. A view with gaps or overlap gets the strides of its clone."""
    if tensor.numel() == 0:
        return None
    torch = sys.modules["torch"]
    strides: tuple[int, ...] = tensor.stride()
    if not _is_dense(tensor.shape, strides):
        view = torch.empty_strided(tensor.shape, strides, device="meta")
        strides = torch.empty_like(view).stride()
    filled = 1
    for stride, length in zip(reversed(strides), reversed(tensor.shape), strict=True):
        # Even where a length is 1, the stride decides which memory format PyTorch sees.
        if stride != filled:
            return strides
        filled *= length
    return None


def _has_details(value: Any) -> bool:
    if not is_tensor(value) or value.layout != sys.modules["torch"].strided:
        return False
    plain = is_exactly(value, "torch", "Tensor") and not value.requires_grad
    return not plain or value.is_cuda or _unusual_strides(value) is not None


def _encode_detailed(tensor: Any) -> object:
    # Libraries hang attributes on plain parameters that are no part of their state.
    of_subclass = not is_exactly(tensor, "torch", "Tensor") and not is_exactly(
        tensor, "torch.nn", "Parameter"
    )
    return (
        Bare(tensor, whole=True),
        _unusual_strides(tensor),
        tensor.device,
        tensor.requires_grad and tensor.is_leaf,
        _class_name(type(tensor)),
        dict(vars(tensor)) if of_subclass else {},
    )


def _decode_detailed(parts: Any) -> Any:
    elements, strides, device, requires_grad, class_name, attributes = parts
    strides = strides or elements.stride()
    if elements.numel() and not _is_dense(elements.shape, strides):
        raise ValueError("a tensor's strides do not fit its shape")
    tensor = _torch().empty_strided(elements.shape, strides, dtype=elements.dtype, device=device)
    tensor = tensor.copy_(elements).as_subclass(_class_named(class_name))
    vars(tensor).update(attributes)
    return tensor.requires_grad_(requires_grad)


def _encode_wrapper(tensor: Any) -> object:
    context = tensor.__tensor_flatten__()[1]
    return _class_name(type(tensor)), inner_tensors(tensor), context, tensor.shape, tensor.stride()


def _decode_wrapper(parts: Any) -> Any:
    class_name, inner, context, shape, strides = parts
    # Whoever keeps the result must not keep all the memory that it arrived in.
    owned = {
        name: tensor if is_wrapper(tensor) else tensor.clone() for name, tensor in inner.items()
    }
    return _class_named(class_name).__tensor_unflatten__(owned, context, shape, strides)


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _class_named(name: str) -> Any:
    """Finds a tensor class among those that this program has defined. It imports nothing."""
    classes = [_torch().Tensor]
    while classes:
        if _class_name(kind := classes.pop()) == name:
            return kind
        classes += kind.__subclasses__()
    raise ValueError(f"it has a {name}, which is unknown here; import that class first")


def _is_sparse(value: Any) -> bool:
    return is_tensor(value) and _short_name(value.layout) in _SPARSE_INDICES


def _encode_sparse(tensor: Any) -> object:
    layout = _short_name(tensor.layout)
    tensor = tensor.detach().coalesce() if tensor.is_sparse else tensor.detach()
    indices = [getattr(tensor, method)() for method in _SPARSE_INDICES[layout]]
    return layout, [*indices, tensor.values()], tensor.shape


def _decode_sparse(parts: Any) -> Any:
    layout, tensors, shape = parts
    if layout not in _SPARSE_INDICES:
        raise ValueError(f"there is no sparse layout {layout!r}")
    make = getattr(_torch(), f"{layout}_tensor")
    tensor = make(*(each.clone() for each in tensors), shape, check_invariants=True)
    return tensor.coalesce() if tensor.is_sparse else tensor


def register_all() -> None:
    def of_type(name: str, encode: Any, decode: Any) -> Extension:
        return Extension(f"torch.{name}", lambda v: is_exactly(v, "torch", name), encode, decode)

    for extension in (
        of_type("dtype", _short_name, _decode_dtype),
        # Replicas have the same kind of device, and not the same index.
        of_type("device", lambda device: device.type, _decode_device),
        of_type("Size", tuple, lambda lengths: _torch().Size(lengths)),
        Extension("torch.Tensor", is_tensor, _encode_elements, _decode_elements, storable=True),
        Extension(
            "torch.permuted", _is_permuted, _encode_permuted, _decode_permuted, in_place=True
        ),
        Extension("torch.detailed", _has_details, _encode_detailed, _decode_detailed, detail=True),
        Extension("torch.opaque", _is_opaque, _refuse_opaque, _refuse_opaque),
        Extension("torch.sparse", _is_sparse, _encode_sparse, _decode_sparse),
        Extension("torch.wrapper", is_wrapper, _encode_wrapper, _decode_wrapper),
    ):
        register(extension)
