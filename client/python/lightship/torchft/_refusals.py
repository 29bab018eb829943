"""The errors for those parts of torchft that Lightship has no counterpart of."""

from typing import Any

from lightship._errors import UsageError


def refusal(what: str, remedy: str) -> UsageError:
    return UsageError(f"torchft's {what} has no counterpart on Lightship; {remedy}")


def refused_class(name: str, remedy: str) -> type[Any]:
    """A class that a program may import and use in annotations, but cannot make an object of."""

    def refuse(self: object, *arguments: object, **keywords: object) -> None:
        raise refusal(name, remedy)

    return type(name, (), {"__init__": refuse})
