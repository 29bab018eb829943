"""The names of torchft's compiled module, from which some programs import them directly."""

from lightship.torchft.coordination import (
    LighthouseClient,
    LighthouseServer,
    ManagerClient,
    ManagerServer,
    Quorum,
    QuorumMember,
)
from lightship.torchft.lighthouse import main as lighthouse_main

__all__ = [
    "LighthouseClient",
    "LighthouseServer",
    "ManagerClient",
    "ManagerServer",
    "Quorum",
    "QuorumMember",
    "lighthouse_main",
]
