"""Collectives over the lane or over the replica."""

from lightship._collectives import Group
from lightship._session import SessionOwner
from lightship._work import Work


class ProcessGroup:
    """Collectives over a set of ranks, from `Manager.process_group` or `Manager.replica_group`.

    Every rank makes the same calls in the same order. No call blocks or raises for a bad argument:
    each returns a Work, and one that is refused vetoes the step and raises from `wait`.

    An array is anything on the CPU that offers DLPack or the buffer protocol, with any strides.
    Its elements count in row-major order. Reductions take float16, bfloat16, float32, float64,
    int32, int64, uint8 and bool, and the other collectives any numeric type.

    An array may also be a CUDA tensor, or a contiguous DLPack array on a GPU. The collective comes
    after the work on the current stream, and once it is done any stream may use the result.
    """

    def __init__(self, manager: SessionOwner, name: str) -> None:
        """Not for users: a Manager makes these."""
        self._group = Group(manager, name)

    def __lightship_group__(self) -> Group:
        """Gives the group to the rest of the package, with no public name for users to rely on."""
        return self._group

    @property
    def rank(self) -> int:
        """This rank's index in the group. It may change in `start_step`."""
        return self._group.rank

    @property
    def size(self) -> int:
        """The number of ranks. It may change in `start_step`."""
        return self._group.size

    def allreduce(self, array: object, op: str = "sum", weight: float | None = None) -> Work:
        """Reduces `array` in place, by "sum", "avg", "max" or "min".

        "avg" divides the sum by the number of contributors, or by the sum of their weights.
        """
        return self._group.submit("allreduce", array, op=op, weight=weight).work

    def allgather(self, output: object, input: object) -> Work:
        """Fills `output`, which is `size` times as long as `input`, with every rank's in order."""
        return self._group.submit("allgather", output, input).work

    def reduce_scatter(self, output: object, input: object, op: str = "sum") -> Work:
        """Reduces `input`, which is `size` times as long as `output`. Each rank gets its part."""
        return self._group.submit("reduce_scatter", output, input, op=op).work

    def broadcast(self, array: object, root: int = 0) -> Work:
        """Copies the array of rank `root`, which must be a contributor, to all."""
        return self._group.submit("broadcast", array, root=root).work

    def barrier(self) -> Work:
        """Completes once every rank has called it."""
        return self._group.submit("barrier").work
