"""A lighthouse's address, with the settings that torchft gives to the lighthouse.

In Lightship those belong to the trainers, since one lighthouse serves many jobs. So they travel in
the address, as in http://host:29510?min_replicas=2&heartbeat_timeout_ms=5000.
"""

from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

from lightship._errors import UsageError


class Address(NamedTuple):
    location: str
    min_replicas: int = 1
    heartbeat_timeout_ms: int | None = None

    def __str__(self) -> str:
        given = self._asdict()
        unusual = {n: given[n] for n, usual in self._field_defaults.items() if given[n] != usual}
        return f"{self.location}?{urlencode(unusual)}" if unusual else self.location


def parse(text: str) -> Address:
    location, _, query = text.partition("?")
    try:
        settings = {name: int(value) for name, value in parse_qsl(query, keep_blank_values=True)}
        return Address(location.rstrip("/"), **settings)
    except (TypeError, ValueError):
        raise UsageError(
            f"the lighthouse's address is {text!r}; after the '?' it may have only min_replicas=N "
            "and heartbeat_timeout_ms=N, joined by '&'"
        ) from None
