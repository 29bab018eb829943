"""torchft's Manager."""

import enum
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch.distributed import ReduceOp
from torch.futures import Future

from lightship import _manager, _options
from lightship.torchft import _groups, _settings
from lightship.torchft._quorums import ExceptionWithTraceback, Quorums
from lightship.torchft._refusals import refusal
from lightship.torchft._state import Load, Save, State
from lightship.torchft.checkpointing.transport import CheckpointTransport
from lightship.torchft.futures import future_timeout
from lightship.torchft.work import ManagedWork

__all__ = ["ExceptionWithTraceback", "Manager", "WorldSizeMode"]

T = TypeVar("T")

MANAGER_PORT_ENV = "TORCHFT_MANAGER_PORT"
TIMEOUT_SEC_ENV = "TORCHFT_TIMEOUT_SEC"
QUORUM_TIMEOUT_SEC_ENV = "TORCHFT_QUORUM_TIMEOUT_SEC"
CONNECT_TIMEOUT_SEC_ENV = "TORCHFT_CONNECT_TIMEOUT_SEC"
QUORUM_RETRIES_ENV = "TORCHFT_QUORUM_RETRIES"

_MINUTE = timedelta(seconds=60)


class WorldSizeMode(enum.Enum):
    """Whether replicas beyond `min_replica_size` contribute, or follow as hot spares."""

    DYNAMIC = 0
    FIXED_WITH_SPARES = 1


class Manager:
    """One rank's membership of a job, with torchft's arguments and methods.

    docs/torchft.md says which of Lightship's options each argument stands for.
    """

    def __init__(
        self,
        pg: _groups.ProcessGroup,
        load_state_dict: Load | None,
        state_dict: Save | None,
        min_replica_size: int,
        use_async_quorum: bool = True,
        timeout: timedelta = _MINUTE,
        quorum_timeout: timedelta = _MINUTE,
        connect_timeout: timedelta = _MINUTE,
        rank: int | None = None,
        world_size: int | None = None,
        world_size_mode: WorldSizeMode = WorldSizeMode.DYNAMIC,
        store_addr: str | None = None,
        store_port: int | None = None,
        lighthouse_addr: str | None = None,
        replica_id: str | None = None,
        port: int | None = None,
        hostname: str | None = None,
        heartbeat_interval: timedelta = timedelta(milliseconds=100),
        checkpoint_transport: CheckpointTransport[Any] | None = None,
        init_sync: bool = True,
        max_retries: int | None = None,
        quorum_retries: int = 0,
    ) -> None:
        """Blocks until a lighthouse has accepted this rank. No state function is called yet."""
        _refuse_custom(pg, checkpoint_transport)
        # Programs read these, so they have the names that they have in torchft.
        self._pg = pg
        self._use_async_quorum = use_async_quorum
        self._min_replica_size = min_replica_size
        self._replica_id = replica_id
        self._timeout = _settings.duration(TIMEOUT_SEC_ENV, "timeout", timeout)
        self._quorum_timeout = _settings.duration(
            QUORUM_TIMEOUT_SEC_ENV, "quorum_timeout", quorum_timeout
        )
        self._connect_timeout = _settings.duration(
            CONNECT_TIMEOUT_SEC_ENV, "connect_timeout", connect_timeout
        )
        self._group_rank, self._group_world_size = _settings.place(rank, world_size)

        patience = self._connect_timeout * (
            1 + (_settings.number(QUORUM_RETRIES_ENV, quorum_retries) or 0)
        )
        address = lighthouse_addr or os.environ.get("TORCHFT_LIGHTHOUSE", "")
        name = _settings.unless_set(replica=_settings.replica_name(replica_id)).get("replica")
        if name is not None and self._group_world_size > 1:
            name, address = _settings.from_first_rank(
                self._group_rank, name, address, store_addr, store_port, max(patience, _MINUTE)
            )
        if self._group_rank != 0:
            hostname, port = None, 0  # In torchft these are those of a server that only rank 0 has.
        options: _options.Options = {
            "replica": name,
            "rank": self._group_rank,
            "ranks_per_replica": self._group_world_size,
            "heal": "overlapped" if use_async_quorum else "blocking",
            **_settings.of_lighthouse(address, min_replica_size),
            **_settings.unless_set(
                audit_every=0,
                backend=pg.backend,
                advertise=hostname,
                data_port=(_settings.number(MANAGER_PORT_ENV, 0) if port is None else port) or None,
                lighthouse_timeout=patience,
                spares="hot",  # The loop of a cold one would never come to its end.
                straggler_timeout=max(self._timeout, self._quorum_timeout),
            ),
        }
        if WorldSizeMode(world_size_mode) is WorldSizeMode.FIXED_WITH_SPARES:
            options |= {"min_replicas": min_replica_size, "max_replicas": min_replica_size}
        if max_retries is not None:
            max_retries = _options.integer("max_retries", max_retries)
        audited = bool(_settings.number("LIGHTSHIP_AUDIT_EVERY", 0))

        manager = _manager.Manager(**options)
        self.__state = State(init_sync=init_sync, may_wait=use_async_quorum)
        self.__quorums = Quorums(manager, self.__state, audited=audited, retries=max_retries)
        if load_state_dict is not None and state_dict is not None:
            self.register_state_dict_fn("default", load_state_dict, state_dict)

    def __lightship_quorums__(self) -> Quorums:
        return self.__quorums

    def register_state_dict_fn(self, key: str, load_state_dict: Load, state_dict: Save) -> None:
        """Adds to what a heal carries. `load_state_dict` gets what a peer's `state_dict` gave."""
        self.__state.add(key, load_state_dict, state_dict)

    def set_state_dict_fns(self, load_state_dict: Load, state_dict: Save) -> None:
        self.register_state_dict_fn("set_state_dict_fns", load_state_dict, state_dict)

    def allow_state_dict_read(self) -> None:
        """Has no effect: state functions run only in start_quorum(), on the caller's thread."""

    def disallow_state_dict_read(self) -> None:
        """Has no effect, for the same reason."""

    def start_quorum(
        self, allow_heal: bool = True, shrink_only: bool = False, timeout: timedelta | None = None
    ) -> None:
        """Starts a step. It blocks until there is a quorum, however long, and until it is healed.

        Raises SystemExit if this replica has been drained.
        """
        if shrink_only:
            raise refusal("shrink_only", "replicas join after any commit, so leave it out")
        if not allow_heal:
            raise refusal("allow_heal=False", "a replica that is behind is always healed")
        self.__quorums.start()

    def wait_quorum(self) -> None:
        """Returns at once, since start_quorum() has waited."""
        self.__quorums.require_start("wait_quorum()")

    def allreduce(
        self, tensor: torch.Tensor, should_quantize: bool = False, reduce_op: Any = ReduceOp.AVG
    ) -> ManagedWork:
        """Reduces in place, over the participants. A peer's failure refuses the step.

        With `should_quantize`, a sum or an average of floats of up to 32 bits travels as int8.
        """
        return self.__quorums.allreduce([tensor], reduce_op, quantize=should_quantize)

    def report_error(self, e: Exception) -> None:
        """Vetoes the step, on all replicas."""
        self.__quorums.report_error(e if isinstance(e, BaseException) else RuntimeError(e))

    def errored(self) -> ExceptionWithTraceback | None:
        """The error that was reported, or of an allreduce that failed, since start_quorum()."""
        return self.__quorums.error()

    def wrap_future(
        self, fut: Future[T], default: T, timeout: timedelta | None = None
    ) -> Future[T]:
        """A future that vetoes the step, and holds `default`, if `fut` fails or takes too long."""

        def value_or_default(done: Future[T]) -> T:
            try:
                return done.wait()
            except Exception as error:
                self.report_error(error)
                return default

        return future_timeout(fut, timeout or self._timeout).then(value_or_default)

    def should_commit(self, timeout: timedelta | None = None) -> bool:
        """Waits for the collectives, votes, and returns the verdict, which all replicas share."""
        return self.__quorums.vote()

    def state_dict(self) -> dict[str, int]:
        """The two counters, for a checkpoint. torchft reads and writes the same."""
        return self.__state.counters()

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Goes with loading a checkpoint, before the first step. A live job's state wins."""
        self.__state.set_counters(state_dict)

    def current_step(self) -> int:
        """The number of committed steps. It jumps in a heal."""
        return self.__state.step

    def batches_committed(self) -> int:
        """The sum of the participants of all committed steps."""
        return self.__state.batches

    def num_participants(self) -> int:
        """The replicas that contribute in the latest quorum, or 0 before the first."""
        return self.__quorums.participants

    def participating_rank(self) -> int | None:
        """This replica's index among those, or None if it is not one of them."""
        return self.__quorums.rank

    def is_participating(self) -> bool:
        """Whether this replica's tensors count in the latest step."""
        return self.__quorums.participating

    def shutdown(self, wait: bool = True) -> None:
        """Leaves the job, which goes on for any other replicas."""
        self.__quorums.close()


def _refuse_custom(pg: object, transport: object) -> None:
    """Code of the program's own that would never be called is refused, and not passed over."""
    if not isinstance(pg, _groups.ProcessGroup) or any(
        hasattr(type(pg), name) for name in ("allreduce", "configure")
    ):
        raise refusal(f"custom process group, here a {type(pg).__name__},", _groups.USE_ANOTHER)
    if transport is not None and any(
        getattr(type(transport), name, None) is not getattr(CheckpointTransport, name)
        for name in ("send_checkpoint", "recv_checkpoint")
    ):
        what = f"custom checkpoint_transport, here a {type(transport).__name__},"
        raise refusal(what, "leave it out, since Lightship moves the state itself")
