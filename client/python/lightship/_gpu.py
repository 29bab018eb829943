"""Every call that the package makes to torch.cuda. Callers have a tensor, so torch is loaded."""

import sys
from typing import Any

# The GPU whose memory this process last lent to Lightship. A rank uses only one.
_in_use: int | None = None


def index(tensor: Any) -> int | None:
    """Returns the index of the GPU that the tensor is on, or None if it is on none."""
    return int(tensor.device.index) if tensor.is_cuda else None


def current_stream(gpu: int) -> int:
    """Returns this thread's current stream on that GPU, as a cudaStream_t."""
    global _in_use
    _in_use = gpu
    return int(sys.modules["torch"].cuda.current_stream(gpu).cuda_stream)


def own_device() -> Any:
    """Returns this rank's GPU, for state that was on one. The CPU if the rank has used none."""
    torch = sys.modules["torch"]
    return torch.device("cpu") if _in_use is None else torch.device("cuda", _in_use)


def finish(tensor: Any) -> None:
    """Waits for a copy into `tensor` to end, so that any thread and stream may use the result."""
    if tensor.is_cuda:
        sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()


def empty(count: int, dtype: str, gpu: int) -> Any:
    """Allocates through torch, whose allocator knows when the streams are done with memory."""
    torch = sys.modules["torch"]
    return torch.empty(count, dtype=getattr(torch, dtype), device=torch.device("cuda", gpu))
