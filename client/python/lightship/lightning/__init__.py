"""Lightship for Lightning: give the Trainer `strategy=LightshipStrategy()`."""

# This comes first, since without the right release of Lightning the other import fails obscurely.
from lightship.lightning import _hooks  # noqa: F401
from lightship.lightning._strategy import LightshipStrategy

__all__ = ["LightshipStrategy"]
