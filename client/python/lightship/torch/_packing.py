"""Joins sequences of tokens, and cuts them into rows of one length."""

from collections.abc import Mapping
from typing import Any

import torch

from lightship._errors import UsageError

_Columns = dict[str | None, torch.Tensor]  # The key is None for a sample that is no dict.


class Packer:
    """Rows begin at the multiples of `length`, in a shard of which `tokens` have gone before."""

    def __init__(self, length: int, pad: float | Mapping[str, float] | None, tokens: int) -> None:
        self._length = length
        self._pad = pad
        self.tokens = tokens
        self._held: list[_Columns] = []  # The beginning of the next row.
        self._skip = -tokens % length  # The rest of a row whose beginning was not seen.

    def add(self, sample: Any) -> list[Any]:
        """Returns the rows that this sample completes."""
        columns = _columns(sample)
        count = len(next(iter(columns.values())))
        self.tokens += count
        skip, self._skip = self._skip, max(0, self._skip - count)
        if count <= skip:
            return []
        if self._held and self._held[0].keys() != columns.keys():
            raise UsageError(f"it has {[*columns]}, and the sample before {[*self._held[0]]}")
        self._held.append({key: column[skip:] for key, column in columns.items()})
        left = self.tokens % self._length
        if left >= count - skip:
            return []
        joined = self._take()
        whole = len(next(iter(joined.values()))) - left
        if left:
            self._held = [{key: column[whole:] for key, column in joined.items()}]
        return [
            _row({key: column[at : at + self._length].clone() for key, column in joined.items()})
            for at in range(0, whole, self._length)
        ]

    def finish(self) -> list[Any]:
        """At the end of the shard: the padded last row, if there is one."""
        if not self._held or self._pad is None:
            return []
        row = {}
        for key, column in self._take().items():
            value = self._pad.get(key or "") if isinstance(self._pad, Mapping) else self._pad
            if value is None:
                raise UsageError(f"pad has no value for {key!r}; give one for each key")
            filling = column.new_full((self._length - len(column), *column.shape[1:]), value)
            row[key] = torch.cat([column, filling])
        return [_row(row)]

    def _take(self) -> _Columns:
        held, self._held = self._held, []
        return {key: torch.cat([columns[key] for columns in held]) for key in held[0]}


def _columns(sample: Any) -> _Columns:
    given: Mapping[Any, Any] = sample if isinstance(sample, Mapping) else {None: sample}
    columns: _Columns = {}
    for key, tokens in given.items():
        try:
            listed = list(tokens) if isinstance(tokens, bytes) else tokens
            columns[key] = torch.as_tensor(listed, device="cpu")
            len(columns[key])
        except (TypeError, ValueError, RuntimeError):
            what = "the sample" if key is None else f"the sample's {key!r}"
            raise UsageError(
                f"pack needs sequences of tokens, and {what} is a {type(tokens).__name__}; "
                "tokenize it, and remove any other columns"
            ) from None
    lengths = {key: len(column) for key, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise UsageError(f"pack needs columns of one length, and this sample has {lengths}")
    return columns


def _row(columns: _Columns) -> Any:
    return columns.get(None, columns)
