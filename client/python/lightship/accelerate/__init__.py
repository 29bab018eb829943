"""Lightship for Hugging Face Accelerate: import `Accelerator` from here, and keep the loop."""

# This comes first, since with another release of Accelerate the next import fails obscurely.
from lightship.accelerate import _hooks  # noqa: F401
from lightship.accelerate._accelerator import Accelerator

__all__ = ["Accelerator"]
