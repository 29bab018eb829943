"""Lends an array's elements to the native module as contiguous memory.

The native Buffer deals with strides and alignment. This module deals with the properties of a
PyTorch tensor that DLPack leaves out, and does so without importing torch.
"""

import sys
from typing import Any

from lightship import _gpu
from lightship._errors import UsageError
from lightship._extension import native


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _local_tensor(tensor: Any) -> Any:
    """Returns a plain tensor on the same memory. A DTensor stands for its local shard."""
    if tensor.layout != sys.modules["torch"].strided:
        raise UsageError(f"the tensor is sparse ({tensor.layout}); make it dense with to_dense()")
    if tensor.device.type not in ("cpu", "cuda"):
        raise UsageError(
            f"the tensor is on {tensor.device}, which no backend takes; use the CPU or CUDA"
        )
    if hasattr(tensor, "to_local"):
        # Any operation on a DTensor, even detach(), takes many times as long as this.
        with sys.modules["torch"].no_grad():
            tensor = tensor.to_local()
    tensor = tensor.detach()
    if hasattr(tensor, "trigger_wait"):  # The pending result of a functional collective.
        tensor = tensor.trigger_wait()
    return tensor


class Loan:
    """An array's elements as a native `buffer`, which may be a copy.

    Call `write_back` before relying on the array to hold what was written to `buffer`. Autograd
    counts a writable tensor as written when it is lent, or with `written_later` at `write_back`.
    """

    __slots__ = ("_lazy", "_resolved", "_to_count", "buffer")

    def __init__(
        self, array: object, *, writable: bool, any_dtype: bool = False, written_later: bool = False
    ) -> None:
        self._to_count = array if writable and is_tensor(array) else None
        self._lazy: Any = None
        self._resolved: Any = None
        # A GPU array that is not a tensor is asked, through DLPack, to be ready on stream 0.
        stream = 0
        if is_tensor(array):
            array, stream = self._export(array, writable)
        self.buffer = native.Buffer(array, writable, any_dtype, stream)
        if not written_later:
            self._count_write()

    def _count_write(self) -> None:
        # Autograd can then tell that a tensor it saved has been overwritten.
        if self._to_count is not None:
            sys.modules["torch"].autograd.graph.increment_version(self._to_count)
            self._to_count = None

    def _export(self, tensor: Any, writable: bool) -> tuple[object, int]:
        torch = sys.modules["torch"]
        local = _local_tensor(tensor)
        gpu = _gpu.index(local)
        dense = local
        # A negated or conjugated view only sets a flag, so its memory holds the opposite sign.
        if local.is_neg() or local.is_conj():
            dense = local.resolve_neg().resolve_conj()
        # The native side cannot follow strides on a GPU.
        if gpu is not None and not dense.is_contiguous():
            if writable and any(
                s == 0 and n > 1 for s, n in zip(local.stride(), local.shape, strict=True)
            ):
                raise UsageError(
                    "elements of the tensor share memory, as after expand(); pass a copy"
                )
            dense = dense.contiguous()
        if dense is not local:
            self._lazy, self._resolved = local, dense
        try:
            capsule = torch.utils.dlpack.to_dlpack(dense)
            return capsule, 0 if gpu is None else _gpu.current_stream(gpu)
        except (RuntimeError, BufferError) as error:
            raise UsageError(f"the tensor's memory cannot be shared: {error}") from None

    @property
    def staged(self) -> bool:
        """Whether `buffer` is a copy, and so needs `write_back`."""
        return self._lazy is not None or self.buffer.staged

    def write_back(self) -> None:
        self._count_write()
        self.buffer.write_back()
        if self._lazy is not None:
            self._lazy.copy_(self._resolved)
            _gpu.finish(self._lazy)
