"""The API of torchft 0.2.0, on Lightship.

`python -m lightship.torchft SCRIPT` runs a program that imports it under the name `torchft`.
Names are imported when they are first used, so that the launcher and a lighthouse need no PyTorch.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightship.torchft.data import DistributedSampler
    from lightship.torchft.ddp import DistributedDataParallel
    from lightship.torchft.manager import Manager
    from lightship.torchft.optim import Optimizer
    from lightship.torchft.process_group import (
        ProcessGroupBabyNCCL,
        ProcessGroupBabyXCCL,
        ProcessGroupGloo,
        ProcessGroupNCCL,
        ProcessGroupXCCL,
    )

__all__ = [
    "DistributedDataParallel",
    "DistributedSampler",
    "Manager",
    "Optimizer",
    "ProcessGroupBabyNCCL",
    "ProcessGroupBabyXCCL",
    "ProcessGroupGloo",
    "ProcessGroupNCCL",
    "ProcessGroupXCCL",
]

_HOMES = dict.fromkeys(__all__, "process_group") | {
    "DistributedDataParallel": "ddp",
    "DistributedSampler": "data",
    "Manager": "manager",
    "Optimizer": "optim",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    # Programs use torchft.process_group and the like after a bare `import torchft`.
    if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
