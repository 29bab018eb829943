"""Loads the native module so that its Gloo and Protobuf never mix with PyTorch's copies."""

import ctypes
import importlib
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

# The destructor of gloo::Context. PyTorch exports it, but not globally unless told to.
_GLOO_SYMBOL = "_ZN4gloo7ContextD1Ev"


def _load() -> ModuleType:
    flags = os.RTLD_NOW | os.RTLD_LOCAL
    if hasattr(ctypes.CDLL(None), _GLOO_SYMBOL):
        if not hasattr(os, "RTLD_DEEPBIND"):
            raise ImportError(
                "another Gloo is loaded globally, as by TORCH_USE_RTLD_GLOBAL, and would crash "
                "Lightship's; import lightship before torch"
            )
        flags |= os.RTLD_DEEPBIND
    before = sys.getdlopenflags()
    sys.setdlopenflags(flags)
    try:
        return importlib.import_module("lightship._native")
    except ModuleNotFoundError as error:
        raise ImportError(
            "Lightship's native module has not been built; run `pip install .`, or "
            "scripts/python-test in a checkout"
        ) from error
    finally:
        sys.setdlopenflags(before)


if TYPE_CHECKING:
    from lightship import _native as native
else:
    native = _load()

__all__ = ["native"]
