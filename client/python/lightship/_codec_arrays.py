"""The codec's extensions for NumPy's types. Array elements travel as bytes."""

import importlib
import math
import sys
from typing import Any

from lightship._codec import Extension, Raw, register


def is_exactly(value: object, module: str, *names: str) -> bool:
    """Whether `value` is exactly one of a module's types, without importing the module."""
    loaded = sys.modules.get(module)
    return any(type(value) is getattr(loaded, name, None) for name in names)


def check_size(shape: tuple[int, ...], item_bytes: int, raw: Raw) -> None:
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
    check_size(shape, dtype.itemsize, raw)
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


def _is_in_fortran_order(value: Any) -> bool:
    return is_exactly(value, "numpy", "ndarray") and value.flags.fnc


def register_all() -> None:
    for extension in (
        Extension(
            "ndarray", lambda v: is_exactly(v, "numpy", "ndarray"), _encode_ndarray, _decode_ndarray
        ),
        Extension(
            "ndarray.T", _is_in_fortran_order, lambda a: a.T, lambda a: a.transpose(), detail=True
        ),
        Extension("numpy.scalar", _is_numpy_scalar, _encode_numpy_scalar, _decode_numpy_scalar),
    ):
        register(extension)
