"""The optimizer whose zero_grad() starts a step, and whose step() votes."""

from typing import Any

import torch

from lightship._errors import UsageError
from lightship.torchft.manager import Manager


class OptimizerWrapper(torch.optim.Optimizer):
    """Steps `optim` only if the step is committed. The state and the hooks are that one's."""

    def __init__(self, manager: Manager, optim: torch.optim.Optimizer) -> None:
        # The base class is there for schedulers, which check the type. It must hold no state.
        self.manager = manager
        self.optim = optim

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.manager.start_quorum()
        self.optim.zero_grad(set_to_none)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise UsageError("a closure would run after the vote; run the backward pass first")
        if self.manager.should_commit():
            self.optim.step()

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def __getattr__(self, name: str) -> Any:
        # Not all: a GradScaler that saw a fused optimizer's flag would leave the unscaling to this.
        if name in ("param_groups", "state", "defaults") or name.endswith("_hooks"):
            return getattr(self.optim, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


Optimizer = OptimizerWrapper
