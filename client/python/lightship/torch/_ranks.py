"""The ranks of one replica, as a checkpoint's writers and readers."""

import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch

from lightship._errors import StateError
from lightship.torch import _private

T = TypeVar("T")


class Ranks:
    """Passes small values between the ranks, for one thread at a time.

    It has connections of its own, on the host. The training's group may be NCCL's, and a sibling
    may be waiting there in a collective of the model's.

    All the ranks make the same calls. One raises StateError if a rank has gone or stays away for
    `patience` seconds, and then so do all later ones.
    """

    def __init__(self, rank: int, count: int, patience: float) -> None:
        self.rank = rank
        self.count = count
        self._patience = patience
        self._group: Any = None
        try:
            if count > 1:
                self._group = _private.host_group(rank, count, timedelta(seconds=patience))
        except RuntimeError as error:
            raise StateError(f"the ranks of this replica cannot meet: {error}") from error

    @property
    def connected(self) -> bool:
        return self.count == 1 or self._group is not None

    def hang_up(self) -> None:
        """Ends the wait of any sibling for this rank."""
        self._group = None

    def gather(self, value: T, patience: float | None = None) -> list[T]:
        """Every rank's value."""
        return self._exchange(value, lambda values: values, patience)

    def each(self, task: Callable[[], T]) -> T:
        """Runs `task` on every rank, and returns this one's result. If one fails, all raise."""
        outcome = _attempt(task)
        self.combine(lambda: _result(outcome) is None, lambda _: None)
        return _result(outcome)

    def on_first(self, task: Callable[[], T]) -> T:
        """Runs `task` on rank 0. Every rank gets its result, or its failure."""
        return self.combine(lambda: None, lambda _: task())

    def combine(self, task: Callable[[], Any], finish: Callable[[list[Any]], T]) -> T:
        """Runs `task` on every rank, and `finish` with the results on rank 0. All get its result.

        If either fails, all the ranks raise: a StateError as it is, and anything else as OSError.
        """

        def decide(outcomes: list[Any]) -> T | Exception:
            return _attempt(lambda: finish([_result(outcome) for outcome in outcomes]))

        return _result(self._exchange(_attempt(task), decide, None))

    def _exchange(self, value: Any, decide: Callable[[list[Any]], T], patience: float | None) -> T:
        if not self.connected:
            raise StateError("the ranks of this replica have lost one another")
        wait = timedelta(seconds=patience or self._patience)
        siblings = range(1, self.count)
        try:
            if self.rank != 0:
                self._send(value, 0, wait)
                return cast(T, self._receive(0, wait))
            decision = decide([value, *(self._receive(rank, wait) for rank in siblings)])
            for rank in siblings:
                self._send(decision, rank, wait)
            return decision
        except RuntimeError as error:
            why = str(error)
        except BaseException:
            self.hang_up()
            raise
        # Out here no traceback keeps the connections open.
        self.hang_up()
        raise StateError(f"another rank of this replica has gone, or did not come: {why}")

    def _send(self, value: object, rank: int, wait: timedelta) -> None:
        message = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for part in (torch.tensor([len(message)], device="cpu"), message):
            self._group.send([part], rank, 0).wait(wait)

    def _receive(self, rank: int, wait: timedelta) -> Any:
        length = torch.tensor([0], device="cpu")
        self._group.recv([length], rank, 0).wait(wait)
        message = bytearray(int(length))
        self._group.recv([torch.frombuffer(message, dtype=torch.uint8)], rank, 0).wait(wait)
        return pickle.loads(message)


def _attempt(task: Callable[[], T]) -> T | Exception:
    """The result, or an error that can be sent. Storage libraries raise all kinds."""
    try:
        return task()
    except StateError as error:
        return StateError(str(error))
    except OSError as error:
        return OSError(str(error) if type(error) is OSError else _named(error))
    except Exception as error:
        return OSError(_named(error))


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _result(outcome: T | Exception) -> T:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
