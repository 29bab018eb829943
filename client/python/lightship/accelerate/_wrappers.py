"""What `prepare` returns for a DataLoader and for a scheduler."""

from collections.abc import Callable, Iterator
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler


class PreparedLoader:
    """Stands for Accelerate's own prepared DataLoader, whose other names it has."""

    _is_accelerate_prepared = True

    def __init__(
        self,
        given: DataLoader[Any],
        stock: DataLoader[Any],
        iterate: Callable[["PreparedLoader"], Iterator[Any]],
    ) -> None:
        self.stock = stock
        self._iterate = iterate
        streamed = isinstance(given.dataset, IterableDataset)
        # A run divides a stream between the ranks by itself.
        self.for_training = given if streamed else stock
        sampler = given.sampler if given.batch_sampler is None else given.batch_sampler
        sampler = getattr(sampler, "sampler", sampler)
        self.shuffles = not streamed and not isinstance(sampler, SequentialSampler)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(self)

    def first_batch(self) -> Any:
        """It is read here, with no workers to start and no collective."""
        loader = self.for_training
        order: dict[str, Any] = {"batch_sampler": loader.batch_sampler}
        if isinstance(loader.dataset, IterableDataset):
            order = {"batch_size": loader.batch_size}
        elif loader.batch_sampler is None:
            order = {"batch_size": None, "sampler": loader.sampler}
        return next(iter(DataLoader(loader.dataset, collate_fn=loader.collate_fn, **order)))

    def __len__(self) -> int:
        return len(self.stock)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stock"), name)


class PreparedScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """Asks the Accelerator whether a step is due, and for arguments that all replicas share."""

    def __init__(
        self, stock: AcceleratedScheduler, if_due: Callable[[list[Any]], list[Any] | None]
    ) -> None:
        self.__dict__ = dict(vars(stock))
        self._if_due = if_due

    def step(self, *args: Any, **kwargs: Any) -> None:
        values = self._if_due([*args, *kwargs.values()])
        if values is not None:
            super().step(
                *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))
            )
