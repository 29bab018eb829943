"""Importing this as torchft makes that name, and those below it, stand for lightship.torchft.

Both names give the same module objects, so no class exists twice.
"""

import importlib
import importlib.util
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

_WITHOUT_COUNTERPART = (
    "checkpointing._rwlock",
    "checkpointing._serialization",
    "collectives",
    "http",
    "multiprocessing",
    "otel",
    "parameter_server",
    "quantization",
    "torchcomms",
    "torchx",
    "utils",
)


class _Aliases(Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "torchft" or not module:
            return None
        if module in _WITHOUT_COUNTERPART or importlib.util.find_spec(f"lightship.{name}"):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name.partition(".")[2] in _WITHOUT_COUNTERPART:
            why = f"{name} has no counterpart on Lightship; docs/torchft.md lists what has one"
            raise ImportError(why, name=name)
        # An import statement gives whatever is in sys.modules once the module has run.
        sys.modules[name] = importlib.import_module(f"lightship.{name}")


sys.modules[__name__] = importlib.import_module("lightship.torchft")
sys.meta_path.insert(0, _Aliases())
