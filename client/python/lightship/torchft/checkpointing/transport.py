"""The base of torchft's transports."""

from typing import Generic, NoReturn, TypeVar

from lightship.torchft._refusals import refusal

T = TypeVar("T")


class CheckpointTransport(Generic[T]):
    """It moves nothing, and a Manager refuses a subclass that would."""

    def send_checkpoint(self, *arguments: object, **keywords: object) -> NoReturn:
        raise self._refusal("send_checkpoint")

    def recv_checkpoint(self, *arguments: object, **keywords: object) -> NoReturn:
        raise self._refusal("recv_checkpoint")

    def metadata(self) -> NoReturn:
        raise self._refusal("metadata")

    def disallow_checkpoint(self) -> None:
        """Has no effect, since it serves nothing."""

    def shutdown(self, wait: bool = True) -> None:
        """Has no effect, since it has started nothing."""

    def _refusal(self, method: str) -> Exception:
        return refusal(f"{type(self).__name__}.{method}", "a Manager moves the state by itself")
