"""Training that synchronises only now and then: LocalSGD, and DiLoCo with streaming fragments."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn
from torch.optim import Optimizer

from lightship import _options
from lightship._errors import UsageError
from lightship._gradients import WIRES
from lightship._typing import Unpack
from lightship.torch._checkpoints import Checkpoints
from lightship.torch._fragments import Fragments
from lightship.torch._inner_loop import InnerLoop
from lightship.torch._layout import DataParallel, Layout
from lightship.torch._model import Model, listed
from lightship.torch._model_manager import ModelManager, setting
from lightship.torch._windows import WindowAveraging

# A model this small arrives in an instant, which costs less than the window that rolling takes.
_TINY_BYTES = 16 << 10
# Each bucket waits for a few round trips, and here they have no backward pass to hide behind.
_QUANTIZED_BUCKET_BYTES = 256 << 20


class DiLoCo(ModelManager):
    """Each replica trains alone, and an outer optimizer applies the mean of their progress.

        diloco = DiLoCo(model, inner_optimizer, outer_optimizer, sync_every=100, fragments=4)
        loader = Loader(diloco, dataset, batch_size=32)
        for inner_step in diloco.steps(10_000):
            inner_optimizer.zero_grad()
            for inputs, targets in loader:
                loss_fn(model(inputs), targets).backward()
            inner_optimizer.step()

    It is a Manager whose step is a window of `sync_every / fragments` inner steps, which ends by
    synchronising the next fragment. So `step`, `record` and checkpoints go by windows.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module],
        inner_optimizer: Optimizer | Iterable[Optimizer],
        outer_optimizer: Optimizer | Iterable[Optimizer],
        *,
        sync_every: int,
        fragments: Fragments = 1,
        delay: int = 0,
        blend: float = 0.0,
        state: Mapping[str, object] | None = None,
        data_parallel: DataParallel = None,
        seed: int | None = None,
        checkpoints: Checkpoints | None = None,
        wire: str = "widen",
        **options: Unpack[_options.Options],
    ) -> None:
        """Both optimizers are over the model's parameters. Only this class steps the outer one.

        Each fragment is synchronised once in `sync_every` inner steps. `fragments` is a number that
        divides it, or a list with the modules or parameters of each. `state` is what the inner loop
        changes, such as a scheduler: a joiner gets it, and it is not audited. `data_parallel`,
        `seed`, `checkpoints` and `wire` are as for Replica.

        A fragment's progress is sent `delay` inner steps before its window ends, and is reduced and
        voted on while those run. `blend` is the share of the local weights that is then kept. With
        balance="speed", a slow replica leaves inner steps out, so that nobody waits for it.
        """
        _check_options(options)
        modules = Model(model)
        inner = listed("the inner optimizer", inner_optimizer, Optimizer)
        outer = listed("the outer optimizer", outer_optimizer, Optimizer)
        if set(inner) & set(outer):
            raise UsageError("the inner and the outer optimizer are the same object; make two")
        for optimizer in inner:
            modules.groups_of(optimizer)
        window = WindowAveraging(
            modules, inner, outer, state or {}, fragments, sync_every, delay, blend
        )
        quantized = _options.word("wire", wire, *WIRES) in ("int8", "int4")
        balance = _options.word("balance", setting(options, "balance") or "even", "even", "speed")
        self.__loop = InnerLoop(
            window, balanced=balance == "speed", may_use_nccl=modules.on_gpu and not quantized
        )
        reduction: dict[str, object] = {"wire": wire}
        if quantized:
            reduction["bucket_bytes"] = _QUANTIZED_BUCKET_BYTES
        tiny = sum(p.numel() * p.element_size() for p in modules.parameters.values()) < _TINY_BYTES
        super().__init__(
            Layout(modules, data_parallel),
            window,
            window.make_pieces(),
            seed=seed,
            checkpoints=checkpoints,
            reduction=reduction,
            options={
                **options,
                "heal": options.get("heal") or ("blocking" if tiny else "rolling"),
                "balance": "even",  # The lighthouse's balance would divide global_batches.
            },
        )

    @property
    def inner_step(self) -> int:
        """The number that `steps` yielded last."""
        return self.__loop.inner_step

    def steps(self, until: int | None = None) -> Iterator[int]:
        """Yields the numbers of inner steps, and synchronises between them when one is due.

        `until` counts inner steps, and is rounded up to a whole window. The numbers jump after a
        heal, and where a slow replica leaves some out. When they are over, the model has the global
        weights. A later loop goes on from the local ones, also after a `break`.
        """
        return self.__loop.run(self, until)

    def start_step(self, until: int | None = None) -> bool:
        """Starts a window. Loops use `steps`."""
        return super().start_step(until)


class LocalSGD(DiLoCo):
    """Each replica trains alone, and every `sync_every` steps all take the mean of their weights.

    This is DiLoCo with plain SGD at a learning rate of 1 outside, and it has the same loop.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module],
        optimizer: Optimizer | Iterable[Optimizer],
        *,
        sync_every: int,
        state: Mapping[str, object] | None = None,
        data_parallel: DataParallel = None,
        seed: int | None = None,
        checkpoints: Checkpoints | None = None,
        wire: str = "widen",
        **options: Unpack[_options.Options],
    ) -> None:
        """`optimizer` is the inner one. The keywords are DiLoCo's."""
        modules = Model(model)
        optimizers = listed("the optimizer", optimizer, Optimizer)
        trained = {name for o in optimizers for group in modules.groups_of(o) for name in group}
        trained.update(modules.trainable())
        mean = torch.optim.SGD([p for n, p in modules.parameters.items() if n in trained], lr=1)
        super().__init__(
            modules.module,
            optimizers,
            mean,
            sync_every=sync_every,
            state=state,
            data_parallel=data_parallel,
            seed=seed,
            checkpoints=checkpoints,
            wire=wire,
            **options,
        )


def _check_options(options: _options.Options) -> None:
    if options.get("batches_per_replica") is None and setting(options, "global_batches"):
        raise UsageError(
            "global_batches would have survivors redo a lost replica's inner steps; use "
            "batches_per_replica"
        )
    if options.get("heal") is not None:
        name = "heal, when a step is a whole window,"
        _options.word(name, options["heal"], "rolling", "blocking")
    if (spares := setting(options, "spares")) is not None:
        _options.word("spares, when each replica has inner state of its own,", spares, "cold")
