"""Lightship for Hugging Face Transformers: import `Trainer` from here."""

# This comes first, since with another release of Transformers the next import fails obscurely.
from lightship.transformers import _hooks  # noqa: F401
from lightship.transformers._trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
