"""What a rank tells the driver."""

from typing import NamedTuple

from compare.timeline import TimedAttempt

REPLICAS = 2

# Names the folder of a run. The driver listens on a Unix socket in it.
FOLDER_VARIABLE = "TORCHFT_PROGRAMS_FOLDER"
SOCKET = "driver"


class Hello(NamedTuple):
    replica: int
    rank: int
    pid: int
    package: str  # The one that its `torchft.Manager` really comes from.


class Step(NamedTuple):
    """One call of the optimizer's `step`, whether or not it was committed."""

    began: float
    attempt: TimedAttempt
    counter: int  # The program's own count of steps, by which it ends.
    loss: float
    weights: str  # A hash of this rank's shards.


class Finished(NamedTuple):
    weights: str
