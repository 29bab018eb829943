"""How far a DiLoCo replica has come on its own, and how a checkpoint or a successor takes that up.

The registered state is that of a window's start with the global weights, which is all that a joiner
needs. A record has the rest: the inner optimizers, the local weights, and the place in the window.
"""

import logging
from typing import Any

import torch

from lightship import _codec, _mailbox
from lightship._errors import StateError
from lightship._extension import native
from lightship._manager import Manager
from lightship.torch._global_weights import GlobalWeights
from lightship.torch._inner_state import InnerState
from lightship.torch._model import Model
from lightship.torch._pace import Pace
from lightship.torch._pieces import Piece
from lightship.torch._position import Position
from lightship.torch._ranks import Ranks
from lightship.torch._shards import local
from lightship.torch._training_state import TrainingState

Record = dict[str, Any]

# How long a rank waits for the others to load the pieces that come before a record.
_MEETING_SECONDS = 600.0


class InnerProgress:
    """Counts a window's inner steps, and saves and loads records.

    A record that has been loaded takes effect when the next step begins. Only then is it known
    whether a live job's state has replaced it, and whether this replica has the same batches.
    """

    def __init__(
        self, model: Model, weights: GlobalWeights, inner: InnerState, length: int, pace: Pace
    ) -> None:
        self._model = model
        self._weights = weights
        self._inner = inner
        self.length = length
        self.pace = pace
        # Some inner step has run one of the Manager's collectives. Joiners must know, as it decides
        # whether those come before the vote or after it.
        self.runs_collectives = False
        self._counted = 0
        self._open = False  # An inner step has begun, and has not been counted.
        self._opened_on_a_sum = False
        self._trusted = True
        self._share: list[int] | None = None  # The window's batch indices, if the loop has asked.
        self._reading = self._read_before = ""  # The second is from a record.
        self._joined: int | None = 0  # None stands for the step that is about to begin.
        self._loaded: Record | None = None
        self._prepared_in_epoch = 0
        # All ranks of the replica know that it has been asked to drain.
        self.leaving = False

    def attach(self, manager: Manager, state: TrainingState) -> None:
        self._manager = manager
        self._position = Position(manager)
        state.add_optional("diloco_join", Piece(self._save_join, self._load_join), healed=True)
        state.add_optional("diloco", Piece(self._save, self._load_checkpoint), healed=False)
        state.is_past_commit = lambda: self.done > 0

    @property
    def done(self) -> int:
        """How many of the window's `length` inner steps are in the local weights.

        One in which the loop was left is among them if an optimizer had stepped.
        """
        return self._counted + (self._open and self._inner.stepped)

    @property
    def joined(self) -> int:
        """The first window whose inner steps the local weights have had."""
        return self._position.step if self._joined is None else self._joined

    def open_inner_step(self) -> None:
        self._opened_on_a_sum = self._summing
        self._counted, self._open, self._inner.stepped = self.done, True, False

    def count_inner_step(self, reading: str) -> None:
        """`reading` says in words what the window's Loaders have read."""
        self._counted, self._open = self._counted + 1, False
        if self._read_before and reading not in self._read_before:
            self._log(
                logging.WARNING,
                f"this window began with {self._read_before} and goes on with {reading}, so some "
                "of its samples are skipped or repeated; change the batch size only for a "
                "checkpoint of a whole window",
            )
        self._reading, self._read_before = reading, ""

    def pass_over(self, count: int) -> None:
        """Counts inner steps that this replica leaves out."""
        self._counted += count

    def batches(self, share: list[int]) -> list[int]:
        """Each index in `share` stands for one batch in each of the window's inner steps."""
        self._share = share or self._share
        return [index * self.length + self._counted for index in share]

    def close_window(self) -> None:
        self._counted, self._open, self._share = 0, False, None
        self._reading = self._read_before = ""
        self._inner.leave_window()

    def start_over(self) -> None:
        """Called when the weights are replaced. A checkpoint of layout 1 loads nothing more."""
        self.close_window()
        self.pace.left_out = []
        self._joined = 0

    def prepare(self) -> None:
        self._prepared_in_epoch = self._position.epoch
        if self.done == 0:
            self._inner.leave_window()  # The caller may have changed something between two loops.

    def begin(self) -> None:
        self._take_up_record()
        self._joined = self.joined
        self._inner.enter_window()

    def end(self) -> None:
        if self._loaded is not None and self._loaded["done"] == 0:
            self._take_up_record()

    def distrust_open_step(self) -> None:
        """Called before a rescue, which may follow an error halfway through an update."""
        self._trusted = not (self._open and self._inner.stepped)
        if self._open and not self._opened_on_a_sum:
            self._model.clear_gradients()

    @property
    def _summing(self) -> bool:
        """Whether gradients wait for a later inner step, since no optimizer has used them."""
        return self.done > 0 and not self._inner.stepped

    def _save(self) -> Record:
        if self._loaded is not None:
            return self._loaded
        position = self._position
        gradients = {n: p.grad for n, p in self._model.parameters.items() if p.grad is not None}
        return {
            "id": (position.replica, position.epoch, position.step, self.done),
            "length": self.length,
            "done": self.done,
            "trusted": self._trusted,
            "share": self._share,
            "reading": self._reading,
            "joined": self._joined,
            "optimizers": self._inner.save_optimizers(),
            "state": self._inner.save_state() if self.done else None,
            "weights": _codec.Bare(self._weights.local_weights()),
            "left_out": self.pace.left_out,
            "sent": self._weights.save_held(),
            "gradients": _codec.Bare(gradients if self._summing else {}),
        }

    def _load_checkpoint(self, record: Record) -> None:
        if record["length"] != self.length:
            raise StateError(
                f"it was saved with windows of {record['length']} inner steps, and they have "
                f"{self.length} here, so steps and batches would be skipped or repeated; keep "
                f"sync_every / fragments at {record['length']}, or use another directory"
            )
        # A final error may have stopped the ranks at different places.
        ranks = Ranks(self._position.rank, self._position.ranks_per_replica, _MEETING_SECONDS)
        places = ranks.gather((record["done"], record["trusted"]))
        self._loaded = {**record, "trusted": set(places) == {(record["done"], True)}}

    def _save_join(self) -> dict[str, Any]:
        """What a donor adds to the registered state. One that is leaving adds its record."""
        position, loaded = self._position, self._loaded
        leaving = self.leaving or (
            position.ranks_per_replica == 1 and self._manager.drain_requested
        )
        # A checkpoint has this piece too, and needs no second record. A heal begins a new epoch.
        healing = position.epoch != self._prepared_in_epoch and not (
            position.outcome or position.stranded
        )
        return {
            "groups": self._inner.groups(),
            "fastest": self.pace.fastest,
            "runs_collectives": self.runs_collectives,
            "loaded": loaded and loaded["id"],
            # The joiner of a donor that has no progress of its own is that donor's equal.
            "joined": self._joined if loaded is None and self._weights.untrained else None,
            "record": _pack(self._save()) if leaving and healing else None,
        }

    def _load_join(self, join: dict[str, Any] | None) -> None:
        join = join or {"groups": {}, "loaded": None, "joined": None, "record": None}
        # After a rolling heal the global weights are in place, and were not loaded.
        self._weights.drop_local()
        self.close_window()
        self.pace.left_out, self.pace.fastest = [], join.get("fastest")
        self.runs_collectives = join.get("runs_collectives", False)
        self._inner.regroup(join["groups"])
        self._joined = join["joined"]
        if self._loaded is not None and self._loaded["id"] == join["loaded"]:
            return  # Both have just resumed from one checkpoint.
        self._loaded = None
        if join["record"] is None:
            return
        # The job's state is worth more than its inner part, so this heal must not fail for that.
        try:
            record = _unpack(*join["record"])
            if record["length"] != self.length:
                raise StateError(f"its windows had {record['length']} inner steps")
            self._loaded = record
        except StateError as error:
            self._log(logging.WARNING, f"cannot take over its donor's inner state: {error}")

    def _take_up_record(self) -> None:
        self._inner.regroup({})
        record, self._loaded = self._loaded, None
        if record is None:
            return
        done, share = record["done"], record["share"]
        session = self._manager.__lightship_session__()
        if not record["trusted"] or (done and share and share != session.native.batches()):
            why = "were on other batches" if record["trusted"] else "ended in an error"
            self._log(logging.INFO, f"starts the window over, as its saved inner steps {why}")
            self._inner.load_optimizers(record["optimizers"], keep_settings=True)
            self._joined = None
            return
        if done:
            self._inner.enter_window()
            self._inner.load_state(record["state"])
            self._reading = self._read_before = record["reading"]
        self._inner.load_optimizers(record["optimizers"], keep_settings=False)
        self._weights.load_local(record["weights"])
        self.pace.left_out = record.get("left_out", [])
        if "sent" in record:
            self._weights.load_held(record["sent"])
        for name, gradient in record["gradients"].items():
            parameter = self._model.parameters[name]
            parameter.grad = torch.empty_like(parameter, dtype=gradient.dtype)
            local(parameter.grad).copy_(local(gradient))
        self._counted, self._share, self._joined = done, share, record["joined"]
        self._inner.stepped = False

    def _log(self, level: int, text: str) -> None:
        _mailbox.log(level, f"{self._position.replica}: {text}")


def _pack(record: Record) -> object:
    """Encodes a record into plain bytes, which a trainer of the first release can pass over."""
    tree, buffers = _codec.encode(record, "the inner state")
    return tree.decode(), [_codec.Raw(buffer.export()) for _, buffer in buffers]


def _unpack(tree: str, raws: list[_codec.Raw]) -> Record:
    buffers = [native.Buffer(raw.memory, True, False) for raw in raws]
    record: Record = _codec.decode(tree.encode(), buffers)
    return record
