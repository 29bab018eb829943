"""The result of Manager.allreduce."""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

from lightship._collectives import Submitted
from lightship._errors import LightshipError
from lightship.torch._process_group import JoinedWork


class ManagedWork(JoinedWork):
    """Its future holds the tensor, also after a failure, and is not a list as PyTorch's are.

    Once `wait` has returned, so have the callbacks of that future. torchft's programs rely on that.
    """

    def __init__(
        self, started: Sequence[Submitted], tensors: list[torch.Tensor], *, in_step: bool
    ) -> None:
        super().__init__(started, tensors, None, in_step=in_step)
        self._future: torch.futures.Future[Any] | None = None
        self._resolving = threading.RLock()

    @property
    def error(self) -> LightshipError | None:
        return next((work.error for work in self._works if work.error is not None), None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            succeeded = super().wait(timeout)
        except LightshipError:
            self._resolve()
            raise
        self._resolve()
        return succeeded

    def wait_on_host(self) -> None:
        """Unlike `wait`, this is not content with ordering a CUDA stream."""
        for work in self._works:
            work.wait()

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self, timeout: timedelta | None = None) -> None:
        self.wait(timeout)

    def get_future(self) -> torch.futures.Future[Any]:
        with self._resolving:
            if self._future is None:
                self._future = torch.futures.Future()
                super().get_future()  # This calls `wait` once the collective is done.
            return self._future

    def _resolve(self) -> None:
        with self._resolving:
            if self._future is not None and not self._future.done():
                self._future.set_result(self._result[0] if len(self._result) == 1 else self._result)
