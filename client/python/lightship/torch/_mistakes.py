"""Finds what a loop does around the reduction: raises if that is wrong, and warns if it may be."""

import gc
import logging
import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DistributedSampler

from lightship import _codec, _mailbox
from lightship._errors import UsageError
from lightship._manager import Manager
from lightship.torch import _private
from lightship.torch._layout import Layout
from lightship.torch._pieces import Piece
from lightship.torch._process_group import ManagedProcessGroup
from lightship.torch._shards import local

# How often a suspicion brings an audit, and how many steps are checked for equal data.
_LOOKS = 3
_SAMPLE = 4096

_BACKWARD_AFTER_COMMIT = (
    "a backward pass ran between commit() and the end of optimizer.step(), as in a closure, so the "
    "update has gradients that were not reduced. Run every backward pass before commit(); an "
    "optimizer that needs several for one update, such as L-BFGS or SAM, needs a step for each"
)


class Mistakes:
    """Watches one Replica's loop. Each warning is given once.

    What changes the model outside the reduction may still be right, if every replica does the same.
    So that brings a warning and an audit of the next step, which fails if the replicas differ.
    """

    def __init__(
        self,
        manager: Manager,
        layout: Layout,
        optimizers: Sequence[Optimizer],
        state: Mapping[str, object],
    ) -> None:
        self._manager = manager
        self._layout = layout
        self._model = layout.model
        self._optimizers = optimizers
        self._known = {id(each) for each in (*optimizers, *state.values())}
        self._schedulers = {n: s for n, s in state.items() if isinstance(s, LRScheduler)}
        self._schedule_at_refusal: dict[str, int] = {}
        self._times: Counter[str] = Counter()
        self._committed = False
        self._backward_after_commit = False
        self._stepped: set[int] = set()
        self._stepping = False
        self._thread = 0
        # Each unknown optimizer that has stepped, with its gradients from the start of the step.
        self._others = weakref.WeakKeyDictionary[Optimizer, set[tuple[int, int]]]()
        self._versions: dict[str, int] = {}
        self._state_sizes: dict[int, int] = {}
        self._own_gradients: torch.Tensor | None = None
        # The last thing seen that could make an audit fail.
        self.suspicion = ""
        # PyTorch keeps this hook for the whole process, which must not keep a Replica in its job.
        weak = weakref.proxy(self)
        self._hooks = [register_optimizer_step_pre_hook(lambda o, *_: weak.on_any_step(o))]
        weakref.finalize(self, self._hooks[0].remove)
        for optimizer in optimizers:
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def has_stepped(self, optimizer: Optimizer) -> bool:
        """Since the last commit."""
        return id(optimizer) in self._stepped

    def require_commit(self, what: str) -> None:
        if not self._committed:
            raise UsageError(f"{what} without a commit; put it under `if replica.commit():`")

    def prepare(self) -> None:
        self._committed = self._stepping = False
        before, self._schedule_at_refusal = self._schedule_at_refusal, {}
        for name, last_epoch in before.items():
            if self._schedulers[name].last_epoch != last_epoch:
                raise UsageError(
                    f"state {name!r} was stepped after a refusal, which moves the schedule without "
                    "an update; put its step() under `if replica.commit():`"
                )

    def begin(self) -> None:
        self._thread = threading.get_ident()
        self._versions = self._trainable_versions()
        for other in self._others:
            self._others[other] = _gradient_versions(other)

    def look_for_schedule(self, pieces: Mapping[str, Piece]) -> None:
        """No audit shows a scheduler that starts afresh on every replica, as after a resume."""
        scheduled = any("initial_lr" in g for each in self._optimizers for g in each.param_groups)
        trees = (_codec.encode(piece.save(), name)[0] for name, piece in pieces.items())
        if scheduled and not any(b'"last_epoch"' in tree for tree in trees):
            self._warn(
                "schedule",
                "an optimizer has a scheduler that checkpoints do not hold, so a resume would "
                'start it afresh; pass state={"scheduler": scheduler} to Replica',
            )

    def on_gradient(self) -> None:
        self._backward_after_commit = self._committed

    def on_edit(self, name: str) -> None:
        self._warn(
            "edit",
            f"the gradient of {name!r} was changed between backward() and commit(), where it is "
            "still this replica's sum over its own batches. To clip or unscale as under DDP, call "
            "replica.clip_grad_norm_() after a true commit",
        )

    def on_rewrite(self, name: str) -> None:
        self._warn(
            "rewrite",
            f"the gradient of {name!r} was changed but not zeroed before backward(), so whatever "
            "is left of the last result is reduced again; change it right after that commit",
        )

    def before_commit(self, *, never_zeroes: bool, own_data: bool) -> None:
        """With `own_data`, the loop has never asked for its batches."""
        # A step may unfreeze a parameter, or give an optimizer a new one.
        for optimizer in self._optimizers:
            self._model.groups_of(optimizer)
        self._layout.check()
        self._check_batch_norms()
        now = self._trainable_versions()
        if changed := [name for name, was in self._versions.items() if now.get(name, was) != was]:
            self._suspect(
                "early update",
                f"parameter {changed[0]!r} was changed before commit(), where a refusal cannot "
                "undo it and other replicas do not follow. Change it under `if replica.commit():`",
            )
        for other, gradients in self._others.items():
            if _gradient_versions(other) - gradients:
                self._warn_of_other(other)
        if never_zeroes:
            self._warn(
                "no zero_grad",
                "the gradients still held the last update's when the backward pass began; unless "
                "that is meant, call optimizer.zero_grad() at the top of the loop",
            )
        self._own_gradients = None
        if own_data and self._manager.contributing and self._manager.num_participants > 1:
            self._look_for_equal_data()

    def after_commit(self, committed: bool) -> None:
        if not committed:
            self._schedule_at_refusal = {n: s.last_epoch for n, s in self._schedulers.items()}
            return
        self._committed, self._backward_after_commit, self._stepped = True, False, set()
        own, self._own_gradients = self._own_gradients, None
        if own is None or self._manager.num_participants == 1:
            return
        if _proportional(own, self._sample_gradients()):
            self._warn_of_equal_data("every replica has computed the same gradients")

    def _trainable_versions(self) -> dict[str, int]:
        parameters = self._model.parameters.items()
        return {name: _private.version(p) for name, p in parameters if p.requires_grad}

    def _check_batch_norms(self) -> None:
        for name, module in self._model.synchronised_norms.items():
            if not module.training or isinstance(module.process_group, ManagedProcessGroup):
                continue
            why = (
                f"{name or 'the model'} is a SyncBatchNorm, whose statistics cannot span replicas. "
                "Use BatchNorm with sync_buffers=True, or GroupNorm, or put it in eval mode"
            )
            if self._manager.num_participants > 1:
                raise UsageError(why)
            self._warn("SyncBatchNorm", f"{why}; as it is, a second replica would end the job")

    def _look_for_equal_data(self) -> None:
        self._times["look"] += 1
        if self._times["look"] <= _LOOKS:
            self._own_gradients = self._sample_gradients()
        if self._times["look"] > 1:
            return
        kinds = [DistributedSampler, *DistributedSampler.__subclasses__()]
        samplers = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
        ranks = self._manager.ranks_per_replica, self._layout.data_size
        if any(getattr(sampler, "num_replicas", 0) in ranks for sampler in samplers):
            self._warn_of_equal_data("a DistributedSampler knows only this replica's ranks")

    def _sample_gradients(self) -> torch.Tensor:
        """Some elements of the last layers' gradients, which differ if the data does."""
        gradients = [p.grad for p in self._model.parameters.values() if p.grad is not None]
        dense = [local(each) for each in gradients[-4:] if each.layout == torch.strided]
        parts = [each.flatten()[:_SAMPLE].to("cpu", torch.float64, copy=True) for each in dense]
        return torch.cat(parts) if parts else torch.zeros(0)

    def _warn_of_equal_data(self, sign: str) -> None:
        self._warn(
            "equal data",
            f"the replicas seem to train on the same samples: {sign}. Read the data with "
            "lightship.torch.Loader, or by the indices in replica.batches()",
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def on_any_step(self, optimizer: Optimizer) -> None:
        ours = id(optimizer) in self._known or self._stepping
        if ours or threading.get_ident() != self._thread or self._contains_ours(optimizer):
            return
        # One for a model of its own is fine, unless a step's backward pass turns out to reach that.
        self._others[optimizer] = _gradient_versions(optimizer)
        if any(self._model.has(p) for group in optimizer.param_groups for p in group["params"]):
            self._warn_of_other(optimizer)

    def _contains_ours(self, optimizer: Optimizer) -> bool:
        """Whether it only steps a list of known ones, such as one for each stage of a pipeline."""
        lists = (each for each in vars(optimizer).values() if isinstance(each, list | tuple))
        return any(each and all(id(item) in self._known for item in each) for each in lists)

    def _warn_of_other(self, optimizer: Optimizer) -> None:
        self._warn(
            "other optimizer",
            f"an optimizer ({type(optimizer).__name__}) that Replica does not know has stepped. "
            "Unless it is for this replica alone, pass it and its modules to Replica in lists, so "
            "that its gradients are reduced and its state is healed and saved",
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_step(self, *_: Any) -> None:
        self.require_commit("optimizer.step() was called")
        self._stepping = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepping = False
        self._stepped.add(id(optimizer))
        if self._backward_after_commit:
            self._backward_after_commit = False
            self._suspect("closure", _BACKWARD_AFTER_COMMIT)
        # State that appears now must not wait for the first heal to be refused.
        size = sum(len(e) if isinstance(e, dict) else 1 for e in optimizer.state.values())
        if self._state_sizes.get(id(optimizer)) != size:
            _codec.encode(optimizer.state_dict(), "the optimizer's state")
            self._state_sizes[id(optimizer)] = size

    def _suspect(self, kind: str, text: str) -> None:
        self._warn(kind, text)
        self.suspicion = text
        if self._times[kind] <= _LOOKS:
            self._manager.__lightship_session__().native.request_audit()

    def _warn(self, kind: str, text: str) -> None:
        self._times[kind] += 1
        if self._times[kind] == 1:
            _mailbox.log(logging.WARNING, f"{self._manager.replica}: {text}")


def _gradient_versions(optimizer: Optimizer) -> set[tuple[int, int]]:
    gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
    return {(id(each), _private.version(each)) for each in gradients if each is not None}


def _proportional(own: torch.Tensor, reduced: torch.Tensor) -> bool:
    """Whether the two differ only by a factor, such as the weight of a step."""
    if own.shape != reduced.shape or not reduced.any():
        return False
    factor = own.dot(reduced) / reduced.dot(reduced) if own.count_nonzero() > 1 else 1
    return torch.allclose(own, factor * reduced, rtol=1e-5, atol=0)
