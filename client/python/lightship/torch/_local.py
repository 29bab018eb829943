"""Training that synchronises only now and then: LocalSGD, and DiLoCo with streaming fragments."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import nn
from torch.optim import Optimizer

from lightship import _options
from lightship._errors import UsageError
from lightship.torch import _pieces
from lightship.torch._checkpoints import Checkpoints
from lightship.torch._fragments import Fragments, split
from lightship.torch._member import Batches, Member, setting
from lightship.torch._model import Model, listed
from lightship.torch._pieces import Piece
from lightship.torch._shards import like, local


class DiLoCo(Member):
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
        state: Mapping[str, object] | None = None,
        seed: int | None = None,
        checkpoints: Checkpoints | None = None,
        wire: str = "widen",
        **options: Unpack[_options.Options],
    ) -> None:
        """Both optimizers are over the model's parameters. Only this class steps the outer one.

        Each fragment is synchronised once in `sync_every` inner steps. `fragments` is a number that
        divides it, or a list with the modules or parameters of each. `state` is what the inner loop
        changes, such as a scheduler: a joiner gets it, and it is not audited. `seed`, `checkpoints`
        and `wire` are as for Replica.
        """
        _check_options(options)
        modules = Model(model)
        inner = listed("the inner optimizer", inner_optimizer, Optimizer)
        self._outer = listed("the outer optimizer", outer_optimizer, Optimizer)
        if set(inner) & set(self._outer):
            raise UsageError("the inner and the outer optimizer are the same object; make two")
        for optimizer in inner:
            modules.groups_of(optimizer)
        shared = {name for o in self._outer for group in modules.groups_of(o) for name in group}
        self._fragments = split(modules, shared, fragments)
        self._window = _window(_options.integer("sync_every", sync_every), len(self._fragments))
        self._global = {
            name: parameter.detach().clone()
            for name, parameter in modules.parameters.items()
            if name in shared
        }
        _check_covered(modules, self._global)
        self._done = 0  # The inner steps of this window that are in the local weights.
        self._inner_step = 0
        self._started = False
        self._at_window_start: list[_Held] = []
        super().__init__(
            modules,
            self._state(modules, inner, state or {}),
            seed=seed,
            checkpoints=checkpoints,
            reduction={"wire": wire},
            options={**options, "heal": "blocking"},
        )

    @property
    def inner_step(self) -> int:
        """The number that `steps` yielded last."""
        return self._inner_step

    def steps(self, until: int | None = None) -> Iterator[int]:
        """Yields the numbers of inner steps, and synchronises between them when one is due.

        `until` counts inner steps, and is rounded up to a whole window. The numbers jump after a
        heal. Leaving the loop keeps the inner progress, and a later loop goes on from there.
        """
        last = None if until is None else -(-_options.integer("until", until, 64) // self._window)
        while self.start_step(last):
            attempt, leaving = self._session.attempt(), False
            while self._done < self._window and not leaving:
                self._inner_step = self.step * self._window + self._done
                try:
                    yield self._inner_step
                except GeneratorExit:
                    self._abandon(attempt)
                    raise
                self._done += 1
                leaving = self._done < self._window and self._asked_to_leave()
            # Only a commit lets the last holder heal a successor, and alone it waits for nobody.
            # In the final window, though, a commit would pass for the end of the job.
            if leaving and (self.num_participants > 1 or self.step + 1 == last):
                self.report_error("this replica is leaving in the middle of a window")
                self.should_commit()
            else:
                self._synchronise()

    def start_step(self, until: int | None = None) -> bool:
        """Starts a window. Loops use `steps`."""
        if not self._started:
            self._started = True
            # Weights may have been loaded since this was made.
            for name, value in self._global.items():
                local(value).copy_(local(self._model.parameters[name]))
            self._hold_state()
        return super().start_step(until)

    def _batches(self) -> Batches:
        """Each of a window's indices stands for as many batches as the window has inner steps."""
        return Batches((i * self._window + self._done for i in self._session.batches()), self)

    def _asked_to_leave(self) -> bool:
        """The ranks must leave after the same inner step, or some would wait in the next."""
        asked = torch.tensor(self.drain_requested)
        if self.ranks_per_replica > 1 and not self.replica_group.allreduce(asked, "max").wait():
            return False
        return bool(asked)

    def _synchronise(self) -> None:
        model = self._model
        _check_covered(model, self._global)
        model.reshard()
        names = self._fragments[self.step % len(self._fragments)]
        # A refusal zeroes these. The local weights keep the progress for the next try.
        progress = {
            name: local(self._global[name]) - local(model.parameters[name])
            for name in names
            if model.parameters[name].requires_grad or self._moved(name)
        }
        self._sync.set_gradients(map(model.gradient, names))
        if not self._sync.commit(progress):
            return
        for name, flat in self._sync.take_received().items():
            progress[name] = torch.utils.dlpack.from_dlpack(flat)
        self._apply(progress)
        self._done = 0
        self._hold_state()

    def _hold_state(self) -> None:
        for held in self._at_window_start:
            held.refresh()

    def _moved(self, name: str) -> bool:
        return not torch.equal(local(self._global[name]), local(self._model.parameters[name]))

    def _apply(self, progress: Mapping[str, torch.Tensor]) -> None:
        """Optimizers skip parameters that have no gradient, so only this fragment moves."""
        parameters = self._model.parameters
        self._model.clear_gradients()
        for name, mean in progress.items():
            local(parameters[name]).copy_(local(self._global[name]))
            parameters[name].grad = like(parameters[name], mean.contiguous())
        for optimizer in self._outer:
            optimizer.step()
        self._model.clear_gradients()
        for name in progress:
            local(self._global[name]).copy_(local(parameters[name]))

    def _state(
        self, model: Model, inner: Sequence[Optimizer], state: Mapping[str, object]
    ) -> list[dict[str, Piece]]:
        weights = _pieces.of_tensors(lambda: {**model.parameters, **self._global})

        def load_weights(theirs: Any) -> None:
            weights.load(theirs)
            for name, value in self._global.items():
                local(model.parameters[name]).copy_(local(value))
            model.forget_pass()
            self._done = 0

        pieces = [{**_pieces.of_model("model", model), "model": Piece(weights.save, load_weights)}]
        for index, optimizer in enumerate(self._outer):
            pieces.append({f"outer_optimizer{index or ''}": _pieces.of_optimizer(optimizer, model)})
        moving = _pieces.of_user_state(state)
        for index, optimizer in enumerate(inner):
            moving.append({f"inner_optimizer{index or ''}": _pieces.of_settings(optimizer)})
        for some in moving:
            held = {name: _Held(piece) for name, piece in some.items()}
            self._at_window_start += held.values()
            pieces.append({n: Piece(h.save, h.load, replicated=False) for n, h in held.items()})
        return pieces


class LocalSGD(DiLoCo):
    """Each replica trains alone, and every `sync_every` steps all take the mean of their weights.

    The loop is DiLoCo's, of which this is the case with plain SGD at rate 1 outside.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[nn.Module],
        optimizer: Optimizer | Iterable[Optimizer],
        *,
        sync_every: int,
        state: Mapping[str, object] | None = None,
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
            seed=seed,
            checkpoints=checkpoints,
            wire=wire,
            **options,
        )


class _Held:
    """State that inner steps change, served as it was when the window began.

    A donor may be at the window's end, retrying, while its joiner has the whole window to do.
    """

    def __init__(self, piece: Piece) -> None:
        self._piece = piece
        self.refresh()

    def refresh(self) -> None:
        self._saved = copy.deepcopy(self._piece.save())

    def save(self) -> Any:
        return self._saved

    def load(self, saved: Any) -> None:
        self._piece.load(saved)
        self.refresh()


def _check_options(options: _options.Options) -> None:
    if options.get("batches_per_replica") is None and setting(options, "global_batches"):
        raise UsageError(
            "global_batches would have survivors redo a lost replica's inner steps; use "
            "batches_per_replica"
        )
    if options.get("heal") is not None:
        _options.word("heal, when a step is a whole window,", options["heal"], "blocking")


def _window(sync_every: int, fragments: int) -> int:
    if sync_every <= 0 or sync_every % fragments:
        raise UsageError(
            f"sync_every is {sync_every}; it must be a positive multiple of the number of "
            f"fragments, {fragments}"
        )
    return sync_every // fragments


def _check_covered(model: Model, shared: Mapping[str, object]) -> None:
    for name in model.trainable():
        if name not in shared:
            raise UsageError(
                f"parameter {name!r} is trained but would never be synchronised; give it to the "
                "optimizers from the start, or freeze it"
            )
