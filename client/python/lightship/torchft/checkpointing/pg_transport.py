"""torchft's transport over a process group."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch

from lightship.torchft.checkpointing.transport import CheckpointTransport, T


@dataclass(eq=False)
class PGTransport(CheckpointTransport[T]):
    """Its settings have no effect. Each tensor arrives on the kind of device that it left."""

    pg: object
    timeout: timedelta
    device: torch.device
    state_dict: Callable[[], object] | None = None
