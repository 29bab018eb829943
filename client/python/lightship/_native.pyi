# The module built from client/python/native. _errors.from_status turns each failed status into
# an exception. Blocking calls release the GIL and run signal handlers. In a forked child, calls on
# a Session, Work or GradientSync raise.

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, final

VERSION: str

@final
class Buffer:
    """Contiguous memory: an array's own where it can be, and otherwise a copy on the host."""

    def __init__(self, array: object, writable: bool, any_dtype: bool, stream: int = 0) -> None:
        """With `any_dtype`, elements of a type that cannot be reduced count as bytes."""
    @staticmethod
    def empty(count: int, dtype: str) -> Buffer: ...
    @property
    def count(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def on_gpu(self) -> bool: ...
    @property
    def staged(self) -> bool: ...
    def write_back(self) -> None: ...
    def copy_from(self, source: Buffer) -> None: ...
    def export(self) -> Any:
        """A flat view that offers DLPack and the buffer protocol, and keeps this alive."""

@final
class Work:
    def done(self) -> bool: ...
    def wait(self, seconds: float) -> bool:
        """False if the collective is still running."""
    def precede(self, stream: int) -> bool:
        """Has later work on a CUDA stream wait for it. False unless the caller has launched it."""
    def failure(self) -> tuple[str, str] | None:
        """The code and the message, once it has failed."""
    def wake_when_done(self) -> None:
        """Makes the descriptor of open_mailbox() readable once the collective is done."""

_Entry: TypeAlias = tuple[str, Buffer, bool, bool, str]
_Save: TypeAlias = Callable[[bool, bool], tuple[bytes, Sequence[_Entry], bool, bool]]
_Load: TypeAlias = Callable[[bytes, list[Buffer]], None]

@final
class Session:
    def __init__(self, options: dict[str, object]) -> None: ...
    def close(self, may_finish: bool) -> None: ...
    def register_state(
        self, name: str, save: _Save, load: _Load, replicated: bool, frozen: bool
    ) -> None:
        """`save` takes `for_audit` and `in_place`, as the codec does."""
    def interrupt(self) -> None: ...
    def saving(self) -> bool: ...
    def block_for_last_heal(self) -> None: ...
    def save_progress(self) -> bytes: ...
    def restore_progress(self, progress: bytes) -> None: ...
    def restore_step(self, step: int) -> None:
        """As `restore_progress`, for a checkpoint that has only its step, and no used batches."""
    def start_step(self, until: int) -> bool: ...
    def should_commit(self) -> bool: ...
    def report_error(self, reason: str) -> None: ...
    def batches(self) -> list[int]: ...
    def record(self, name: str, value: float, op: str, weight: float) -> None: ...
    def metrics(self) -> dict[str, float]: ...
    def extend_deadline(self, seconds: float) -> None: ...
    def audit(self) -> tuple[bool, bool]:
        """After a commit: compares the state with that of the replicas that ask at the same step.

        Returns whether this replica's is in doubt, and whether the primary's is. Asking again gives
        the same answer. If the rank has finished, doubt is a final error.
        """
    def agree(self, topic: int, value: str) -> str:
        """After a commit: the first value that a replica with whole state has given for `topic`.

        It is this one's own if that has over 64 KiB, or if no lighthouse says otherwise in time.
        """
    def request_audit(self) -> None:
        """Has the state after the latest or the current step audited, even if audits are off."""
    def set_data_order(self, text: str) -> None:
        """In a step: says what decides its samples. If replicas differ, that is a mismatch."""
    def member_drains(self) -> bool:
        """Whether some replica is drained with the last commit."""
    def unused_batches(self) -> tuple[list[int], int]:
        """The batches that no commit has used: those in the list, and all from the number on."""
    def request_drain(self) -> None: ...
    def drain_requested(self) -> bool: ...
    def finish(self) -> None: ...
    def attempt(self) -> int:
        """A number for the step in progress that no other attempt has, or 0 between steps."""
    def step(self) -> int: ...
    def committed_step(self) -> int | None: ...
    def stranded(self) -> bool:
        """After a final error other than the program's own leaving, or a drain with no primary."""
    def epoch(self) -> int: ...
    def num_participants(self) -> int: ...
    def contributing(self) -> bool: ...
    def is_primary(self) -> bool: ...
    def rank(self) -> int: ...
    def ranks_per_replica(self) -> int: ...
    def replica(self) -> str: ...
    def last_error(self) -> str: ...
    def outcome(self) -> str | None: ...
    def peek_outcome(self) -> str | None:
        """Like `outcome`, but does not count as the program having looked."""
    def shape(self, group: str) -> tuple[int, int]:
        """This rank's index in the group "lane" or "replica", and its size."""
    def submit(
        self,
        group: str,
        kind: str,
        output: Buffer | None,
        input: Buffer | None,
        op: str,
        weight: float | None,
        root: int,
        launches: bool,
        quantized: bool,
    ) -> Work:
        """Keeps the buffers alive while the collective runs. Raises if it is refused.

        With `launches`, one that goes by NCCL is on the GPU when this returns, which may block.
        """

@final
class GradientSync:
    def __init__(
        self, session: Session, op: str, predivide: float, bucket_bytes: int, wire: str
    ) -> None: ...
    def close(self) -> None: ...
    def replace(self, gradients: Sequence[tuple[str, int, str, int | None]]) -> None: ...
    def batches(self) -> list[int]: ...
    def mark(self, name: str, memory: Buffer, used: bool) -> None:
        """Keeps `memory` alive until the step is over."""
    def add_weight(self, weight: float) -> None: ...
    def commit(self, stream: int | None = None) -> bool:
        """With a CUDA stream, that waits for the results on the GPU in place of the host."""
    def used(self, name: str) -> bool: ...

def clip_norm(
    counted: list[Buffer],
    scaled: list[Buffer],
    max_norm: float,
    p: float,
    groups: Sequence[tuple[Session, str]],
    stream: int | None = None,
) -> float: ...
def suggest_nccl(path: str, /) -> None: ...
def parse_duration(text: str) -> float: ...
def heed_sigterm_only_from(sender: int, /) -> None:
    """Exits on a SIGTERM from that process, and ignores others. Children get the default action."""

def open_mailbox() -> int:
    """Queues log lines from now on. The descriptor is readable when there is something new."""

def read_mailbox() -> list[tuple[str, str]]:
    """Takes the queued lines, each with its level."""
