"""Data-parallel training that keeps running while machines fail, leave and join."""

from lightship._errors import JobError, LightshipError, PeerError, StateError, UsageError
from lightship._extension import native as _native_module
from lightship._manager import Manager
from lightship._options import Options
from lightship._process_group import ProcessGroup
from lightship._work import Work

__version__: str = _native_module.VERSION

__all__ = [
    "JobError",
    "LightshipError",
    "Manager",
    "Options",
    "PeerError",
    "ProcessGroup",
    "StateError",
    "UsageError",
    "Work",
]
