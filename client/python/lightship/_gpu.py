"""All that the package asks of torch.cuda. Only called about tensors, so torch is imported."""

import sys
from typing import Any


def index(tensor: Any) -> int | None:
    """Of the GPU that the tensor is on."""
    return int(tensor.device.index) if tensor.is_cuda else None


def current_stream(gpu: int) -> int:
    """This thread's, as a cudaStream_t."""
    return int(sys.modules["torch"].cuda.current_stream(gpu).cuda_stream)


def finish(tensor: Any) -> None:
    """After a copy to `tensor`: waits for it, so that any thread and stream may use the result."""
    if tensor.is_cuda:
        sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()


def empty(count: int, dtype: str, gpu: int) -> Any:
    """From torch's allocator, which knows when the streams are done with memory."""
    torch = sys.modules["torch"]
    return torch.empty(count, dtype=getattr(torch, dtype), device=torch.device("cuda", gpu))
