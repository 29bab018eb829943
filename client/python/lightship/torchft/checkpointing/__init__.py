"""torchft's transports, as holders of settings. Lightship moves the state itself."""

from lightship.torchft.checkpointing.http_transport import HTTPTransport
from lightship.torchft.checkpointing.transport import CheckpointTransport

__all__ = ["CheckpointTransport", "HTTPTransport"]
