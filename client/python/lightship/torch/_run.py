"""What the adapters for Transformers, Accelerate and Lightning share, on top of `Steps`."""

import contextlib
import ctypes
import json
import logging
import os
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightship import _mailbox, _options
from lightship._errors import LightshipError, StateError, UsageError
from lightship.torch._epochs import Batch, Progress, epochs_of
from lightship.torch._model_manager import setting, with_default
from lightship.torch._replica import Replica

T = TypeVar("T")

_DRAINED = 75
_FORMAT = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_ENDS = "lightship_ends"
# In seconds. Between steps a script evaluates and saves, which stock trainers allow as long for.
_BETWEEN_STEPS = 1800.0
_OWN_KEYWORDS = {
    "batches_per_replica": "a step has the same batches however many replicas there are",
    "checkpoints": "the framework writes its own",
    "op": "the framework scales the loss",
    "scaler": "the framework has its own",
}


class Listener(NamedTuple):
    """What a Run asks of its adapter."""

    # Called before any duty of a new primary, and when this replica stops being the primary.
    on_primary: Callable[[bool], None]
    # Writes a checkpoint as the replica leaves. Several replicas may do so at once.
    save_on_leaving: Callable[[], None]


def batches_per_step(accumulation: int, options: Mapping[str, Any]) -> int:
    """The script's own accumulation, unless the job has `global_batches`."""
    given: Any = setting(options, "global_batches")  # type: ignore[arg-type]
    try:
        return accumulation if given is None else int(given)
    except ValueError:
        raise UsageError(f"global_batches is {given!r}; it must be a whole number") from None


class Run:
    """One training run of a framework, which believes that it is alone with this replica's ranks.

        while run.begin():
            for batch in run.batches():
                loss(batch.data).backward()
            if run.commit():
                optimizer.step()
                if run.whole:
                    log, evaluate, run.as_primary(save), and perhaps run.stop()

    The replicas share the batches that the framework would accumulate in one step. So their number
    changes the speed, and never the result. From a commit to the next `begin` nobody is dropped as
    a straggler, for up to half an hour.
    """

    _made = False

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        loader: DataLoader[Any],
        listener: Listener,
        *,
        accumulation: int,
        epoch_limit: int | None = None,
        state: Mapping[str, object],
        scaler: Any,
        op: str,
        options: Mapping[str, Any],
    ) -> None:
        """Blocks until a lighthouse has accepted this rank.

        `loader` gives this rank's batches as in a job of one replica, unless it is over an
        IterableDataset: that one must not be sharded. `state`, `scaler` and `op` are Replica's.
        `options` are further keywords of Replica's, from the user.
        """
        if Run._made:
            raise UsageError(
                "this process has begun a training run already, and a job has only one; start "
                "another job for the next"
            )
        keywords: Any = dict(options)
        for name, why in _OWN_KEYWORDS.items():
            if setting(keywords, name) is not None:
                raise UsageError(f"{name} cannot be set here, since {why}; leave it out")
        self.size = keywords["global_batches"] = batches_per_step(accumulation, keywords)
        seed = _options.integer("seed", keywords.pop("seed", torch.initial_seed()), bits=65)
        # A script may seed each rank differently, and the order of the data must not follow that.
        self.progress = Progress(from_first_rank(seed))
        state = {**state, **keywords.pop("state", {}), "progress": self.progress}
        keywords = with_default({"sync_buffers": True, **keywords}, "heal", "rolling")  # type: ignore[typeddict-item]
        self.replica = Replica(
            model, optimizers, state=state, scaler=scaler, op=op, seed=0, **keywords
        )
        self._steps = self.replica.__lightship_steps__()
        self._epochs = epochs_of(self.replica, loader, self.progress, self.size, epoch_limit)
        Run._made = True
        if not self._steps.state.layout.model.on_gpu:
            _keep_freed_memory()
        # It tells this job's checkpoints from those that an earlier one wrote at the same step.
        self._writer = from_first_rank(uuid.uuid4().hex)
        self.replica.register_state(
            "writer", save=lambda: self._writer, load=lambda name: setattr(self, "_writer", name)
        )
        self._listener = listener
        self._excuse = contextlib.ExitStack()
        # What the primary has been asked to do since the last commit, each with its `state_dict`.
        self._duties: list[tuple[Callable[[], None], dict[str, Any]]] = []
        self._record_of_duty: dict[str, Any] | None = None
        self._quorum = 0
        self._agreements: Counter[str] = Counter()
        self._warned_of_idle = False
        self.is_primary = False
        # False while a rolling heal is under way. Apply the updates then, and do nothing else.
        self.whole = True
        self.stopping = self._wish_decides = False
        self.finished = False

    @property
    def in_step(self) -> bool:
        return self._steps.position.in_step

    @property
    def epoch_length(self) -> int | None:
        """The batches in this epoch, unless the data is a stream."""
        return self._epochs.length()

    def begin(self) -> bool:
        """Begins a try at a step, which may replace all state. False once the job has finished.

        It raises SystemExit if the replica is drained, or has come too late to get the result,
        since the rest of the script would take its model for the trained one.
        """
        if self.finished:
            return False
        self._excuse.close()
        progress, before = self.progress, self.progress.step
        if progress.epoch_ended:
            progress.epoch, progress.batch, progress.epoch_ended = progress.epoch + 1, 0, False
        with self._saving_if_final():
            # A rolling heal ends in the step before `until`, so a joiner has the result too.
            begun = self._steps.begin(self.replica.step + 1 if self.stopping else None)
        if not begun:
            self._end()
            return False
        self._steps.seed = progress.seed
        self.whole = self.replica.committed_step() is not None
        if progress.step != before:
            self.stopping, self._duties = False, []
        self._follow_primary()
        self._warn_if_idle()
        return True

    def batches(self) -> Iterator[Batch]:
        """What is left to compute of this replica's share. It may be nothing."""
        return iter(()) if self.stopping else self._epochs.batches()

    def commit(self) -> bool:
        """True: `progress` has moved on, and the update is due. False: begin again."""
        replica, stopping = self.replica, self.stopping
        wish = stopping * (replica.num_participants if self._wish_decides else 1)
        replica.record(_ENDS, wish / replica.ranks_per_replica, "sum")
        with self._saving_if_final():
            if not self._steps.commit():
                return False
            self._follow_primary()
            self._duties, self._agreements, self.stopping = [], Counter(), False
            wishes = replica.metrics.get(_ENDS)
            if wishes is None:  # A failover has lost the votes, so one replica speaks for all.
                wishes = self.agree(stopping * replica.num_participants, _ENDS)
            # A replica that stops computes nothing, so the gradients are no step's.
            if wishes := round(wishes):
                if 2 * wishes > replica.num_participants:
                    replica.finish()
                    self._end()
                elif stopping:
                    self._exit(1, "has come to the end of its loop before the others")
                self._steps.state.layout.model.clear_gradients()
                return False
        self.excuse()
        self.progress.step += 1
        self._epochs.advance()
        return True

    def abandon(self) -> None:
        """In a step: gives up this try, in place of `commit`."""
        self.replica.report_error("the training loop was left in the middle of the step")
        self.commit()

    def stop(self, *, by_majority: bool = False) -> None:
        """Has the next step end the job in place of an update. Go on until `begin` is false.

        That step also shows whether the primary has lived to save. One replica's wish is enough,
        unless `by_majority`. Then this replica exits if half of them or more train on.
        """
        self.stopping, self._wish_decides = True, not by_majority

    def end_epoch(self) -> None:
        """After a commit, on all replicas alike: skips the rest of the epoch."""
        self.progress.epoch_ended = True

    def excuse(self) -> None:
        """Gives this replica another half hour in which nobody is dropped, until it begins."""
        self._excuse.close()
        self._excuse.enter_context(self.excused())

    def excused(self) -> contextlib.AbstractContextManager[None]:
        """For slow work inside a step."""
        return self.replica.extend_deadline(_BETWEEN_STEPS)

    def agree(self, value: Any, about: str = "") -> Any:
        """After a commit: one JSON value for all replicas that make as many calls `about` it.

        It is that of the first to ask, among those with whole state. Nobody waits for a slow one.
        """
        if self.finished or self.in_step or not self._steps.after_commit:
            return value
        self._agreements[about] += 1
        topic = zlib.crc32(f"{about} {self.replica.step} {self._agreements[about]}".encode())
        session = self.replica.__lightship_session__()
        with session.blocking():
            return json.loads(session.native.agree(topic, json.dumps(value)))

    def as_primary(self, duty: Callable[[], None]) -> None:
        """Between steps: has the primary do something, such as a save.

        If it is lost before the next update, its successor calls `duty` too. So that must find out
        for itself whether it has been done.
        """
        if self.is_primary:
            duty()
        elif self.whole and not self.finished:
            self._duties.append((duty, self.state_dict()))

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint needs besides the framework's own state, as JSON can hold it."""
        return self._record_of_duty or {
            "format": _FORMAT,
            "writer": self._writer,
            "job": self.replica.state_dict(),
            "progress": self.progress.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Before the first step. The state of a job that is running wins over it."""
        try:
            if saved["format"] != _FORMAT:
                raise StateError(
                    f"the checkpoint's record of the run has the format {saved['format']}; "
                    "upgrade Lightship to resume from it"
                )
            self.replica.load_state_dict(saved["job"])
            self.progress.load_state_dict(saved["progress"])
        except (LookupError, TypeError) as error:
            raise StateError(f"the checkpoint's record of the run is damaged: {error!r}") from None
        progress, was = self.progress, self.progress.length
        if was and progress.batch and (now := self.epoch_length or was) != was:
            progress.batch, progress.length = progress.batch * now // was, now
            self._log(
                logging.WARNING,
                f"the epoch has {now} batches, and had {was} in the checkpoint. It goes on from "
                "the same share of them, which repeats or skips samples unless only the batch size "
                "has changed",
            )

    def _follow_primary(self) -> None:
        """Only the next quorum's primary makes duties up, in case they are what ended the last."""
        duties = self._duties
        if self.replica.epoch != self._quorum:
            self._quorum, self._duties = self.replica.epoch, []
        if self.replica.is_primary == self.is_primary:
            return
        self.is_primary = self.replica.is_primary
        with self.excused():
            self._listener.on_primary(self.is_primary)
            for duty, record in duties if self.is_primary else ():
                self._record_of_duty = record
                self._try(duty, "could not do what the last primary had left; training goes on")
            self._record_of_duty = None

    def _try(self, task: Callable[[], None], failure: str) -> bool:
        try:
            task()
        except Exception as error:  # Each framework and file system has its own kinds.
            self._log(logging.ERROR, f"{failure}: {type(error).__name__}: {error}")
            return False
        return True

    def _end(self) -> None:
        outcome = self.replica.outcome
        if outcome == "finished":
            self.finished = True
        elif outcome == "drained":
            saved = self._save_on_leaving()
            self._exit(_DRAINED if saved else 1, f"is drained at step {self.progress.step}")
        else:
            self._exit(0, "does not have the result of the job, which has finished without it")

    def _exit(self, code: int, why: str) -> NoReturn:
        self._log(logging.WARNING, f"{why}, and exits with code {code}")
        self.finished = True
        self.replica.close()
        raise SystemExit(code)

    @contextlib.contextmanager
    def _saving_if_final(self) -> Iterator[None]:
        try:
            yield
        except LightshipError:
            if self._steps.position.stranded:
                self._save_on_leaving()
            raise

    def _save_on_leaving(self) -> bool:
        """A replica that is stranded cannot count on a primary, and so acts as one."""
        position = self._steps.position
        due = position.stranded or position.is_primary
        if not due or position.epoch == 0 or position.committed_step is None:
            return True
        self.is_primary = True
        self._listener.on_primary(True)
        return self._try(self._listener.save_on_leaving, "could not save before leaving")

    def _warn_if_idle(self) -> None:
        replicas = self.replica.num_participants
        if replicas > self.size and self.is_primary and not self._warned_of_idle:
            self._warned_of_idle = True
            self._log(
                logging.WARNING,
                f"{replicas} replicas share each step's {self.size} accumulated batches, so some "
                "are idle; multiply the script's gradient accumulation by the number of replicas",
            )

    def _log(self, level: int, text: str) -> None:
        _mailbox.log(level, f"{self.replica.replica}: {text}")


def from_first_rank(value: T) -> T:
    """Rank 0's value, on all the ranks of a replica."""
    values = [value]
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def tensorboard_keywords() -> dict[str, str]:
    """For a SummaryWriter, so that a primary never overwrites the events of the one before it.

    tensorboardX names a file by the host and the second alone.
    """
    return {"filename_suffix": f".{uuid.uuid4().hex[:8]}"}


def _keep_freed_memory() -> None:
    """Stops glibc from giving each step's activations back to the kernel, to be faulted in again.

    That takes about 5% of a step on a CPU. The frameworks' own DDP happens to be spared it.
    """
    if not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        # Setting either ends glibc's own tuning of both, which would come to this limit for mmap.
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
