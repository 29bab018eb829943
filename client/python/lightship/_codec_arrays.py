"""The codec's extensions for NumPy's and PyTorch's types. Array elements travel as bytes.

A DTensor needs its mesh to be rebuilt, so lightship.torch adds that.
"""

import importlib
import math
import sys
from typing import Any

from lightship._codec import Extension, Raw, register


def _is(value: object, module: str, *names: str) -> bool:
    """Whether `value` is exactly one of a module's types, without importing the module."""
    loaded = sys.modules.get(module)
    return any(type(value) is getattr(loaded, name, None) for name in names)


def _check_size(shape: tuple[int, ...], item_bytes: int, raw: Raw) -> None:
    if len(shape) > 64 or any(type(length) is not int or length < 0 for length in shape):
        raise ValueError("an array's shape is malformed")
    if math.prod(shape) * item_bytes != raw.memory.nbytes:
        raise ValueError(f"an array of shape {shape} came with {raw.memory.nbytes} bytes")


def _numpy_dtype(description: Any) -> Any:
    dtype = importlib.import_module("numpy").dtype(description)
    if dtype.kind not in "biufcmMSU":
        raise ValueError(f"an array of {dtype} is not plain data; use a numeric dtype")
    return dtype


def _encode_ndarray(array: Any) -> object:
    memory = sys.modules["numpy"].ascontiguousarray(array).reshape(-1)
    return _numpy_dtype(array.dtype).str, array.shape, Raw(memory.view("uint8"))


def _decode_ndarray(parts: Any) -> Any:
    dtype, shape, raw = _numpy_dtype(parts[0]), parts[1], parts[2]
    _check_size(shape, dtype.itemsize, raw)
    return sys.modules["numpy"].frombuffer(raw.memory, dtype).reshape(shape)


def _is_numpy_scalar(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))


def _encode_numpy_scalar(scalar: Any) -> object:
    return _numpy_dtype(scalar.dtype).str, scalar.tobytes()


def _decode_numpy_scalar(parts: Any) -> Any:
    dtype = _numpy_dtype(parts[0])
    if dtype.itemsize == 0:  # An empty string.
        return dtype.type()
    return sys.modules["numpy"].frombuffer(parts[1], dtype)[0]


def _encode_torch_dtype(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _decode_torch_dtype(name: str) -> Any:
    torch = importlib.import_module("torch")
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this PyTorch has no dtype {name!r}")
    return dtype


def _encode_tensor(tensor: Any) -> object:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise ValueError("the tensor is sparse or quantized; save a dense one")
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # A tensor of one element is contiguous with any stride, which view() refuses.
    flat = flat.as_strided((flat.numel(),), (1,))
    return tensor.dtype, tuple(tensor.shape), Raw(flat.view(torch.uint8))


def _decode_tensor(parts: Any) -> Any:
    torch = importlib.import_module("torch")
    dtype, shape, raw = parts
    _check_size(shape, dtype.itemsize, raw)
    if raw.memory.nbytes == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(raw.memory, dtype=dtype).reshape(shape)


def register_all() -> None:
    for extension in (
        Extension(
            "ndarray", lambda v: _is(v, "numpy", "ndarray"), _encode_ndarray, _decode_ndarray
        ),
        Extension("numpy.scalar", _is_numpy_scalar, _encode_numpy_scalar, _decode_numpy_scalar),
        Extension(
            "torch.dtype",
            lambda v: _is(v, "torch", "dtype"),
            _encode_torch_dtype,
            _decode_torch_dtype,
        ),
        Extension(
            "torch.Size",
            lambda v: _is(v, "torch", "Size"),
            tuple,
            lambda lengths: importlib.import_module("torch").Size(lengths),
        ),
        Extension(
            "torch.Tensor",
            lambda v: _is(v, "torch", "Tensor") or _is(v, "torch.nn", "Parameter"),
            _encode_tensor,
            _decode_tensor,
        ),
    ):
        register(extension)
