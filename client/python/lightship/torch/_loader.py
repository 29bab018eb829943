"""Turns a step's batch indices into data."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightship import _options
from lightship._errors import UsageError
from lightship.torch._batches import MISSING, Batches, Settings, check_indexed
from lightship.torch._indexed_batches import IndexedBatches
from lightship.torch._sampled_order import SampledOrder
from lightship.torch._steps import StepsOwner
from lightship.torch._stream import as_stream
from lightship.torch._stream_batches import StreamBatches


class Loader:
    """Yields this rank's slice of each batch that the current step has to compute.

    The dataset is read as one run of passes, each of which has every sample once. A batch is the
    same on whichever replica computes it. After a change of `batch_size` the run goes on with the
    samples that no step has committed.
    """

    def __init__(
        self,
        replica: StepsOwner,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        worker_init_fn: Callable[[int], None] | None = None,
        new_order: bool = False,
        passes: int | None = None,
        sampler: Iterable[int] | None = None,
        **options: Any,
    ) -> None:
        """The data-parallel ranks of a replica divide `batch_size` between them.

        `replica` is a Replica, a LocalSGD or a DiLoCo. `dataset` has len() and indexing, or is a
        Stream or a Hugging Face IterableDataset. With `shuffle` each pass has a new order of the
        samples, or of a stream's shards, which the replica's `seed` picks. A heal or a resume with
        another length, `shuffle` or `seed` is refused, unless `new_order` allows it.

        With `passes`, the replica's steps end once that many are committed. A `sampler`, such as a
        WeightedRandomSampler, gives each pass of an indexed dataset its order.

        The other keywords are DataLoader's, less those that choose a batch's samples. Workers are
        always persistent.
        """
        try:
            self.__steps = steps = replica.__lightship_steps__()
        except AttributeError:
            raise UsageError(
                "a Loader's first argument must be a Replica, a LocalSGD or a DiLoCo"
            ) from None
        self.__passes = None if passes is None else _options.integer("passes", passes)
        if self.__passes is not None and self.__passes <= 0:
            raise UsageError(f"passes is {passes}; it must be positive, or None for no end")
        options.update(
            num_workers=num_workers, collate_fn=collate_fn, worker_init_fn=worker_init_fn
        )
        settings = Settings.checked(batch_size, steps.data_size, options)._replace(
            shuffle=bool(shuffle), passes=self.__passes, new_order=new_order
        )
        self.__batches: Batches
        if (stream := as_stream(dataset)) is None:
            check_indexed(dataset)
            if sampler is not None:
                SampledOrder.check(sampler)
            self.__batches = IndexedBatches(steps, dataset, sampler, settings)
        elif sampler is None:
            self.__batches = StreamBatches(steps, stream, dataset, settings)
        else:
            raise UsageError("a stream has no indices for a sampler; give it a shuffle_buffer")
        if passes is not None:
            steps.end_when(self.__is_over)
        self.__may_lack_batches = passes is not None or stream is not None

    @property
    def current_pass(self) -> int:
        """How many whole passes have been committed. It is the same on all replicas."""
        return self.__batches.current_pass

    def __len__(self) -> int:
        """The number of batches to compute now.

        A stream with one data-parallel rank may give fewer, where its last pass runs out.
        """
        self.__enter_step()
        batches = self.__steps.batches()[:]
        return self.__batches.count(batches) if batches else 0

    def __iter__(self) -> Iterator[Any]:
        # An idle replica must follow a change of the batch size too, though it may never iterate.
        self.__enter_step()
        return self.__read()

    def __read(self) -> Iterator[Any]:
        if not self.__steps.position.in_step:
            raise UsageError(
                "a Loader has batches only during a step; use it inside "
                "`for step in replica.steps(n):`, and replica.evaluate() or a DataLoader outside"
            )
        self.__enter_step()
        batches = self.__steps.batches()
        taking, given = iter(batches), 0
        for data in self.__batches.fetch(batches[:]):  # A slice does not count as taking them.
            next(taking)  # Seeds torch, and so comes after the dataset's own use of it.
            given += data is not MISSING
            self.__steps.count_batches(given, may_lack=self.__may_lack_batches)
            if data is not MISSING:
                yield data
        next(taking, None)

    def __enter_step(self) -> None:
        if self.__steps.position.in_step:
            self.__batches.enter_step()
            self.__steps.count_batches(0, may_lack=self.__may_lack_batches)

    def __is_over(self) -> bool:
        return self.__passes is not None and self.current_pass >= self.__passes
