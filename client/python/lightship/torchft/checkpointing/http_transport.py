"""torchft's default transport."""

from dataclasses import dataclass
from datetime import timedelta

from lightship.torchft.checkpointing.transport import CheckpointTransport, T


@dataclass(eq=False)
class HTTPTransport(CheckpointTransport[T]):
    """Its settings have no effect, and it starts no server."""

    timeout: timedelta
    num_chunks: int
