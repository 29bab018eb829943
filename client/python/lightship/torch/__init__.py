"""Lightship for PyTorch: plain and fully_shard models, LocalSGD and DiLoCo."""

# This comes first, since with a PyTorch that is too old the other imports fail obscurely.
from lightship.torch import _releases  # noqa: F401
from lightship.torch._checkpoints import Checkpoints
from lightship.torch._loader import Loader
from lightship.torch._local import DiLoCo, LocalSGD
from lightship.torch._process_group import ManagedProcessGroup
from lightship.torch._replica import Replica
from lightship.torch._stream import Stream

__all__ = [
    "Checkpoints",
    "DiLoCo",
    "Loader",
    "LocalSGD",
    "ManagedProcessGroup",
    "Replica",
    "Stream",
]
