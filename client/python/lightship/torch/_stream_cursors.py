"""Keeps the plans of a program's streams the same on all ranks, by committing them with steps."""

import json
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lightship._errors import UsageError
from lightship._manager import Manager
from lightship.torch._carrying_sync import CarryingSync
from lightship.torch._data_order import Continuity
from lightship.torch._layout import Layout
from lightship.torch._position import Position
from lightship.torch._stream_plan import Seat, Span, StreamPlan

_MOST_STREAMS = 64
# The data rank, the step's slots as the reader saw them, the Loader's passes, the four numbers of a
# Span, and the length of its mark. The mark follows if there is room, and otherwise room is made.
_REPORT = struct.Struct("<iiqqqqqi")
_FIRST_ROOM = 256
_LEAST_ROWS = 32


class Slots(NamedTuple):
    """How many batches the job's steps have: `least` or more, and with `fixed` exactly that."""

    least: int
    fixed: bool


class Report(NamedTuple):
    """What this rank has read for one of the step's batch indices."""

    slot: int
    slots: int
    passes: int | None
    span: Span | None


@dataclass
class _Entry:
    shards: int
    plan: StreamPlan
    room: int = _FIRST_ROOM
    last_read: int = -1  # The step.
    # It was made in the step in progress, and has not been read. Room for it has to wait for the
    # next step, since only some replicas may begin another attempt at this one.
    dormant: bool = False
    # Of the step in progress: a Loader's passes with the plan for them, and its reports.
    limited: tuple[int | None, StreamPlan] | None = None
    reports: dict[int, Report] = field(default_factory=dict)


class StreamCursors:
    """The streams are known by their descriptions. A replica follows those it has no Loader for."""

    def __init__(self, manager: Manager, layout: Layout, slots: Slots) -> None:
        self._manager = manager
        self._position = Position(manager)
        self._layout = layout
        self._slots = slots
        self._entries: dict[str, _Entry] = {}
        self._declared: dict[str, tuple[object, int]] = {}
        self._continuity = Continuity()

    def attach(self, sync: CarryingSync) -> None:
        self._sync = sync

    def declare(self, key: str, source: object, shards: int) -> None:
        """Notes that the program has made a Loader over `source`."""
        if self._declared.get(key, (source,))[0] is not source:
            raise UsageError(
                f"another Loader already reads {key}, and the two would share their cursors; pass "
                "the same object to go on reading it, or give each Stream its own name"
            )
        if key not in self._entries and len(self._entries) >= _MOST_STREAMS:
            raise UsageError(f"a run can read {_MOST_STREAMS} streams; join some into one Stream")
        dormant = self._position.in_step and key not in self._entries
        self._declared[key] = source, shards
        self._continuity.declare(key)
        self._add_declared()
        self._entries[key].dormant |= dormant

    def check(self, key: str) -> None:
        """Raises if a Loader seems to stand in for one that read another stream."""
        if self._entries[key].last_read < 0:
            self._continuity.check(key)

    @property
    def carried(self) -> bool:
        """Whether the step in progress commits any cursors."""
        return bool(self._carried())

    def current_pass(self, key: str) -> int:
        return self._entries[key].plan.current_pass

    def plan(self, key: str, passes: int | None) -> StreamPlan:
        """The plan by which a Loader reads in this step."""
        entry = self._entries[key]
        if entry.dormant and self._sync.sending:
            raise UsageError(
                f"{key} is first read in the last `delay` inner steps of a window, whose commit is "
                "on its way; make the Loader before the loop"
            )
        entry.dormant = False
        self.make_room()
        if entry.limited is None or entry.limited[0] != passes:
            entry.limited = passes, entry.plan.limited(passes)
        return entry.limited[1]

    def rows(self, key: str) -> int:
        """How many slots can report in this step. A job that more than doubles leaves some out."""
        slots = self._entries[key].plan.slots
        return slots if self._slots.fixed else max(_LEAST_ROWS, 1 << (2 * slots - 1).bit_length())

    def reports(self, key: str) -> dict[int, Report]:
        """By batch index, for the Loader to fill in. They outlast a refusal, as gradients may."""
        return self._entries[key].reports

    def make_room(self) -> None:
        """Called in each attempt, before any backward pass."""
        self._sync.make_room(
            {
                key: (self.rows(key), self._layout.data_size * (_REPORT.size + entry.room))
                for key, entry in self._carried().items()
            }
        )

    def send(self) -> None:
        """Just before the commit: joins the reports of the replica's ranks into the cargo."""
        for key, entry in self._carried().items():
            share = self._position.share if entry.reports else []
            reports = [entry.reports[index] for index in share if index in entry.reports]
            self._sync.put(key, [report.slot for report in reports], self._rows(key, reports))

    def receive(self) -> None:
        """Just after a true commit: moves each plan on by what all the replicas have read."""
        for key, entry in self._carried().items():
            if rows := self._sync.take(key):
                self._advance(entry, rows)
        for entry in self._entries.values():
            entry.dormant, entry.limited, entry.reports = False, None, {}

    def save(self) -> str | None:
        saved = {
            key: [entry.shards, entry.room, entry.last_read, entry.plan.save()]
            for key, entry in self._carried().items()
        }
        return json.dumps(saved, separators=(",", ":"), sort_keys=True) if saved else None

    def load(self, saved: str | None) -> None:
        entries = {}
        for key, (shards, room, last_read, plan) in json.loads(saved or "{}").items():
            entries[key] = _Entry(shards, StreamPlan(shards), room, last_read)
            entries[key].plan.load(plan)
        self._entries = entries
        last = max((entry.last_read for entry in entries.values()), default=-1)
        self._continuity.loaded([k for k, entry in entries.items() if entry.last_read == last >= 0])
        self._add_declared()

    def _carried(self) -> dict[str, _Entry]:
        return {key: entry for key, entry in sorted(self._entries.items()) if not entry.dormant}

    def _add_declared(self) -> None:
        for key, (_, shards) in self._declared.items():
            self._entries.setdefault(key, _Entry(shards, StreamPlan(shards)))
        for entry in self._entries.values():
            self._seat(entry.plan, entry.plan.slots)

    def _seat(self, plan: StreamPlan, slots: int) -> None:
        least, fixed = self._slots
        plan.seat(least if fixed else max(least, slots), self._layout.data_size)

    def _rows(self, key: str, reports: list[Report]) -> torch.Tensor:
        """One row for each report, with a part for each data rank."""
        room = self._entries[key].room
        size, ranks = _REPORT.size + room, self._position.ranks_per_replica
        # All ranks must gather as much, though an exception may have cut one's reading short.
        count = len(reports) if ranks == 1 else max(len(self._position.share), len(reports))
        if not count:
            return torch.empty(0)
        mine = bytearray(count * size)
        for at, (_, slots, passes, span) in zip(range(0, len(mine), size), reports, strict=False):
            *numbers, mark = span or Span(-1, 0, 0, 0, b"")
            header = self._layout.data_rank, slots, passes or 0, *numbers, len(mark)
            report = _REPORT.pack(*header) + (mark if len(mark) <= room else b"")
            mine[at : at + len(report)] = report
        gathered = mine if ranks == 1 else bytearray(ranks * len(mine))
        if ranks > 1:
            # If this fails, it refuses the step, and what is sent no longer matters.
            self._manager.replica_group.allgather(gathered, mine).wait()
        parts = torch.frombuffer(gathered, dtype=torch.uint8).view(ranks, count, size)
        # Ranks with the same data rank have read the same, so the first speaks for them.
        whose = parts[:, 0, :4].contiguous().view(torch.int32).flatten().tolist()
        first = [whose.index(n) if n in whose else 0 for n in range(self._layout.data_size)]
        return parts[first, : len(reports)].transpose(0, 1).flatten(1).contiguous()

    def _advance(self, entry: _Entry, rows: dict[int, bytes]) -> None:
        spans, most_slots, longest, passes = {}, 0, 0, 0
        for slot, row in rows.items():
            for at in range(0, len(row), _REPORT.size + entry.room):
                data_rank, slots, passes, *numbers, length = _REPORT.unpack_from(row, at)
                most_slots, longest = max(most_slots, slots), max(longest, length)
                at += _REPORT.size
                mark = row[at : at + length] if length <= entry.room else b""
                if numbers[0] >= 0:
                    spans[Seat(data_rank, slot)] = Span._make([*numbers, mark])
        entry.plan = entry.plan.limited(passes or None)
        entry.plan.commit(spans)
        self._seat(entry.plan, most_slots)
        entry.room = max(entry.room, 1 << (longest - 1).bit_length())
        entry.last_read = self._position.step - 1
