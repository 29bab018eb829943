"""torchft's process groups, as holders of settings. Lightship makes the connections itself."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightship.torchft._refusals import refusal, refused_class

_MINUTE = timedelta(seconds=60)


class ProcessGroup:
    """What a Manager takes as `pg`. It runs no collectives of its own.

    Its timeout has no effect. torchft needs a short one to notice a death, but here it would only
    drop replicas that are slow.
    """

    # The value of Lightship's option `backend`.
    backend: str | None = None

    def __init__(self, timeout: timedelta | float = _MINUTE) -> None:
        self.timeout = timeout

    def getBackendName(self) -> str:
        return f"torchft-{self.backend or 'nccl'}"

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout

    def errored(self) -> None:
        """Always None. `Manager.errored` has the failures."""

    def shutdown(self) -> None:
        """Has no effect, since it holds no connection."""

    def __getattr__(self, name: str) -> Any:
        only_torchfts = ("broadcast_one", "configure", "register", "unregister")
        if name.startswith("_") or not (name in only_torchfts or hasattr(dist.ProcessGroup, name)):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

        def refuse(*arguments: object, **keywords: object) -> None:
            remedy = "give the group to a Manager, and use ManagedProcessGroup(manager)"
            raise refusal(f"{type(self).__name__}.{name}", remedy)

        return refuse


class ProcessGroupGloo(ProcessGroup):
    """Has tensors travel by Gloo, also those on a GPU."""

    backend = "gloo"


class ProcessGroupNCCL(ProcessGroup):
    """Leaves the choice to Lightship, which takes NCCL for tensors on a GPU."""


class ProcessGroupBabyGloo(ProcessGroupGloo):
    """The same as ProcessGroupGloo. No child process is needed to survive a hang."""


class ProcessGroupBabyNCCL(ProcessGroupNCCL):
    """The same as ProcessGroupNCCL."""


class ErrorSwallowingProcessGroupWrapper(ProcessGroup):
    """The same as `pg`, since a peer's failure never raises."""

    def __init__(self, pg: ProcessGroup) -> None:
        super().__init__(pg.timeout)
        self.backend = pg.backend


USE_ANOTHER = "use ProcessGroupGloo or ProcessGroupNCCL"
ProcessGroupXCCL = refused_class("ProcessGroupXCCL", USE_ANOTHER)
ProcessGroupBabyXCCL = refused_class("ProcessGroupBabyXCCL", USE_ANOTHER)
ProcessGroupBaby = refused_class("ProcessGroupBaby", USE_ANOTHER)
ProcessGroupDummy = refused_class("ProcessGroupDummy", USE_ANOTHER)
ProcessGroupWrapper = refused_class("ProcessGroupWrapper", USE_ANOTHER)
FakeProcessGroupWrapper = refused_class("FakeProcessGroupWrapper", USE_ANOTHER)
