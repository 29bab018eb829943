"""Every call that the package makes to torch.cuda. Callers have a tensor, so torch is loaded."""

import importlib.util
import sys
from pathlib import Path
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


def own_stream() -> int | None:
    """Returns this thread's current stream on this rank's GPU, or None if it has used none."""
    return None if _in_use is None else current_stream(_in_use)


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


def view(buffer: Any) -> Any:
    """Returns a tensor on the memory of a native Buffer that is on a GPU, which it keeps alive."""
    torch = sys.modules["torch"]
    if buffer.count == 0:
        return torch.empty(0, dtype=torch.uint8)
    # Given a capsule, torch asks for no order between streams. The bytes are there already.
    return torch.from_dlpack(buffer.export().__dlpack__())


def finish_own_stream() -> None:
    """Waits for this thread's work on this rank's GPU."""
    if _in_use is not None:
        sys.modules["torch"].cuda.current_stream(_in_use).synchronize()


def empty_cache() -> None:
    """Has torch give back the memory that it is not using. The native module calls this."""
    if (torch := sys.modules.get("torch")) is not None:
        torch.cuda.empty_cache()


def packaged_nccl() -> str | None:
    """The path of the NCCL that pip installs with torch, where the system's loader never looks."""
    # This finds the folders of the namespace package without importing anything.
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or ()
    paths = (Path(folder, "nccl/lib/libnccl.so.2") for folder in folders)
    return next((str(path) for path in paths if path.exists()), None)
