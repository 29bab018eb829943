"""Checks users' options and arguments, and converts them to what the native module takes."""

import difflib
import math
import numbers
import operator
import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypedDict

from lightship._errors import UsageError
from lightship._extension import native

Duration = float | timedelta | str
File = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keywords of `Manager`.

    One that is absent or None is read from LIGHTSHIP_ and its name in capitals, and otherwise has
    its default. A duration is seconds, a timedelta, or text such as "500ms".

    docs/options.md has each one's meaning and default.
    """

    address: str | None
    job: str | None
    run_id: str | None
    replica: str | None
    node: str | None
    rank: int | None
    ranks_per_replica: int | None
    min_replicas: int | None
    max_replicas: int | None
    batches_per_replica: int | None
    global_batches: int | None
    balance: str | None
    heal: str | None
    spares: str | None
    backend: str | None
    abort_timeout: Duration | None
    advertise: str | None
    data_port: int | None
    token: str | None
    token_file: File | None
    tls_ca: File | None
    tls_cert: File | None
    tls_key: File | None
    encrypt: bool | None
    heartbeat_timeout: Duration | None
    straggler_timeout: Duration | None
    restart_grace: Duration | None
    lighthouse_timeout: Duration | None
    retry_timeout: Duration | None
    max_retries: int | None
    audit_every: int | None
    drain_on_sigterm: bool | None


def _not_a(name: str, value: object, wanted: str) -> UsageError:
    shown = type(value).__name__ if name == "token" else repr(value)
    return UsageError(f"{name} is {shown}; it must be {wanted}")


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _not_a(name, value, "a string")
    # Undecodable bytes of a file name arrive as lone surrogates, which UTF-8 cannot hold.
    return value.encode(errors="backslashreplace").decode()


def integer(name: str, value: Any, bits: int = 32) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise _not_a(name, value, "a whole number") from None
    if isinstance(value, bool) or whole.bit_length() >= bits:
        raise _not_a(name, value, f"a whole number below 2**{bits - 1}")
    return whole


def number(name: str, value: Any) -> float:
    """Converts a number, or an array or tensor of one element, to a float."""
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise _not_a(name, value, "one number") from None


def seconds(name: str, value: object) -> float:
    if isinstance(value, str):
        try:
            return native.parse_duration(text(name, value))
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
    length = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(length, bool) or not isinstance(length, numbers.Real) or math.isnan(length):
        raise _not_a(name, value, "seconds or a timedelta")
    if float(length) < 0:
        raise _not_a(name, value, "zero or more")
    return float(length)


def word(name: str, value: object, *choices: str) -> str:
    """Returns the choice that `value` spells, ignoring case and surrounding spaces."""
    plain = value.strip().lower() if isinstance(value, str) else None
    if plain in ("average", "mean") and "avg" in choices:
        return "avg"
    if plain is None or plain not in choices:
        raise _not_a(name, value, "one of " + ", ".join(map(repr, choices)))
    return plain


def reduce_op(value: object) -> str:
    return word("op", value, "sum", "avg", "max", "min")


def _name(name: str, value: object) -> str:
    """Takes an integer as well as a string, since replicas and runs are often numbered."""
    return str(value) if type(value) is int else text(name, value)


def _file(name: str, value: object) -> str:
    return text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _flag(name: str, value: object) -> bool:
    if value not in (True, False):
        raise _not_a(name, value, "True or False")
    return bool(value)


_BY_TYPE: dict[object, Callable[[str, Any], object]] = {
    str | None: _name,
    int | None: integer,
    bool | None: _flag,
    Duration | None: seconds,
    File | None: _file,
}


def check(options: Mapping[str, object]) -> dict[str, object]:
    """Checks the names and types. The C++ library checks the values."""
    known = Options.__annotations__
    checked: dict[str, object] = {}
    for name, value in options.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}?" if close else "there are " + ", ".join(known)
            raise UsageError(f"there is no option {name}; {hint}")
        if value is not None:
            checked[name] = _BY_TYPE[known[name]](name, value)
    if "balance" in checked:
        checked["balance"] = word("balance", checked["balance"], "even", "speed")
    if "heal" in checked:
        checked["heal"] = word("heal", checked["heal"], "blocking", "overlapped", "rolling")
    if "spares" in checked:
        checked["spares"] = word("spares", checked["spares"], "cold", "hot")
    if "backend" in checked:
        checked["backend"] = word("backend", checked["backend"], "auto", "gloo", "nccl")
    return checked
