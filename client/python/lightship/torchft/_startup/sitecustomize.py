"""Python runs this as it starts, since the launcher has put this folder on PYTHONPATH.

That alone gives the name torchft to the file beside this one, unless a script's own folder has a
torchft too, as a checkout of torchft does. The finder here wins over that as well.
"""

# Any Python that the program starts runs this, also one too old for Lightship.
from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_HERE = os.path.dirname(os.path.realpath(__file__))


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_HERE]) if name == "torchft" else None


def _run_the_hidden_one() -> None:
    """The installation may have a sitecustomize of its own, further along the path."""
    folders = [os.path.realpath(folder) for folder in sys.path]
    later = folders[folders.index(_HERE) :] if _HERE in folders else []
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in later if folder != _HERE])
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Finder())
_run_the_hidden_one()
