"""torchft's arguments and environment variables, as Lightship's options."""

import os
import uuid
from datetime import timedelta
from typing import Any, cast

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from lightship import _options
from lightship._errors import UsageError
from lightship.torch._model_manager import setting
from lightship.torchft import _address

# A name may have 100 bytes, of which the suffix takes 9.
_MAX_ID_BYTES = 90


def number(variable: str, otherwise: int | None) -> int | None:
    if not (text := os.environ.get(variable, "").strip()):
        return otherwise
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"{variable} is {text!r}; it must be a whole number") from None


def duration(variable: str, name: str, given: timedelta) -> timedelta:
    """As in torchft, the variable overrides the argument."""
    seconds = number(variable, None)
    return timedelta(seconds=_options.seconds(name, given) if seconds is None else seconds)


def unless_set(**options: Any) -> _options.Options:
    """Leaves out those that have a LIGHTSHIP_ variable, an unmodified program's only other way."""
    return cast(_options.Options, {n: v for n, v in options.items() if setting({}, n) is None})


def place(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """This rank's index in its replica, and the number of ranks."""
    index = number("RANK", number("LIGHTSHIP_RANK", 0)) if rank is None else rank
    count = world_size or number("WORLD_SIZE", number("LIGHTSHIP_RANKS_PER_REPLICA", 1))
    return _options.integer("rank", index), _options.integer("world_size", count)


def replica_name(replica_id: object) -> str:
    """torchft lets replicas share an id. Here they would retire each other but for a suffix."""
    stem = str(replica_id or "torchft").encode()[:_MAX_ID_BYTES].decode(errors="ignore")
    return f"{stem}:{uuid.uuid4().hex[:8]}"


def from_first_rank(
    rank: int, name: str, address: str, host: str | None, port: int | None, timeout: timedelta
) -> tuple[str, str]:
    """The replica's name and the lighthouse's address, which in torchft only rank 0 need know."""
    host, port = host or os.environ.get("MASTER_ADDR"), port or number("MASTER_PORT", None)
    if not host or not port:
        raise UsageError(
            "the ranks of a replica agree on its name through their TCPStore; pass store_addr and "
            "store_port, or set MASTER_ADDR and MASTER_PORT, or LIGHTSHIP_REPLICA"
        )
    store = TCPStore(host, port, is_master=False, timeout=timeout, wait_for_workers=False)
    if rank == 0:
        # torchrun's store outlives a restart. The first name stays, since a rank may have read it.
        store.set("lightship/address", address)
        store.compare_set("lightship/replica", "", name)
    name = store.get("lightship/replica").decode()
    return name, address or store.get("lightship/address").decode()


def of_lighthouse(address: str, min_replica_size: int) -> _options.Options:
    """With no address, Lightship's own variable or default applies."""
    location, minimum, heartbeat_ms = _address.parse(address)
    minimum = max(minimum, _options.integer("min_replica_size", min_replica_size))
    return {
        "address": location or None,
        "min_replicas": max(minimum, number("LIGHTSHIP_MIN_REPLICAS", None) or 1),
        **unless_set(heartbeat_timeout=heartbeat_ms and heartbeat_ms / 1000),
    }
