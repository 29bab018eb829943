"""Gives `self.log` in a training batch the result that it would have in one process."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from torchmetrics import Metric

from lightship import _mailbox
from lightship.torch._copies import copied
from lightship.torch._run import Run

# A vote has 32 names of up to 100 bytes, and Lightship and the loop need a few for themselves.
_MOST_NAMES, _LONGEST_NAME = 28, 100
# In an average, a value of this weight leaves nothing of the others.
DECISIVE = 2.0**100
_SWITCHES = {"prog_bar": "P", "logger": "L", "on_step": "S", "on_epoch": "E"}
_OPERATIONS = {"mean": "avg", "sum": "sum", "max": "max", "min": "min"}


class _Series(NamedTuple):
    """The arguments of a `self.log`, as text. A replica that had no batch learns them by vote."""

    name: str
    hook: str
    attribute: str  # The module's torchmetrics.Metric, if that is what was logged.
    switches: str
    reduction: str

    @staticmethod
    def of(meta: Any) -> "_Series":
        switches = "".join(mark for name, mark in _SWITCHES.items() if getattr(meta, name))
        attribute = meta.metric_attribute or ""
        return _Series(meta.name, meta.fx, attribute, switches, meta.reduce_fx.__name__)

    def parts(self) -> list[str]:
        """What the vote carries of it."""
        parts = ["step"] if "S" in self.switches else []
        if "E" in self.switches and not self.attribute:
            parts += ["epoch", "size"] if self.reduction == "mean" else ["epoch"]
        return parts

    def name_of(self, part: str) -> str:
        return "|".join((*self, part))


class SharedResults(_ResultCollection):
    """A training loop's results. What is logged in a batch counts once its step is committed."""

    def __init__(self, module: LightningModule) -> None:
        super().__init__(training=True)
        self._module = module
        self.in_batch = False
        self._logged: list[tuple[_Series, torch.Tensor | None, int]] = []
        self._on_vote: dict[_Series, bool] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        # Lightning compares these between calls, and a vote does not carry them.
        for unused in ("enable_graph", "rank_zero_only", "add_dataloader_idx", "sync_dist"):
            options.pop(unused, None)
        options.update(sync_dist_fn=None, sync_dist_group=None)
        super().log(fx, name, value, **options)

    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        result = self[key]
        shared = self.in_batch and self._fits(series := _Series.of(result.meta))
        if shared and result.is_tensor:
            result.has_reset |= not result.update_called  # Hides it until it has a value.
        else:
            super().update_metrics(key, value, batch_size)
        if shared:
            value = value if result.is_tensor else value._forward_cache
            self._logged.append((series, value, batch_size))

    def record(self, run: Run, *, last: bool) -> None:
        """Puts a batch's values on the vote. A step's value is that of its `last` batch."""
        for series, value, size in self._logged:
            records = {
                "step": (value, "avg", DECISIVE if last else 1),
                "epoch": (value, _OPERATIONS[series.reduction], size),
                "size": (size, "sum", 1),
            }
            for part in series.parts() if value is not None else ():
                run.replica.record(series.name_of(part), *records[part])
        self.discard()

    def discard(self) -> None:
        self._logged = []

    def receive(self, votes: Mapping[str, float]) -> None:
        """Logs what all replicas have put on the vote of a committed step."""
        received: dict[_Series, dict[str, float]] = {}
        for name, value in votes.items():
            *fields, part = name.rsplit("|", len(_Series._fields))
            if len(fields) == len(_Series._fields):
                received.setdefault(_Series(*fields), {})[part] = value
        for series, parts in received.items():
            self._apply(series, parts)

    def save(self) -> dict[str, Any]:
        """The epoch so far, for a heal."""
        results = []
        for _, result in self.valid_items():
            series = _Series.of(result.meta)
            parts = {"step": result._forward_cache}
            if "epoch" in series.parts():
                parts["size"] = size = getattr(result, "cumulated_batch_size", 1)
                parts["epoch"] = result.value / size
            results.append(
                (tuple(series), {k: float(v) for k, v in parts.items() if v is not None})
            )
        metrics = {name: (m._update_count, m.metric_state) for name, m in self._metric_modules()}
        return {"results": results, "metrics": metrics}

    def load(self, saved: Mapping[str, Any]) -> None:
        self.clear()
        for name, metric in self._metric_modules():
            if name in saved["metrics"]:
                metric._update_count, states = copied(saved["metrics"][name])
                metric._computed = None
                for state, value in states.items():
                    setattr(metric, state, value)
        for series, parts in saved["results"]:
            self._apply(_Series(*series), parts)

    def _apply(self, series: _Series, parts: Mapping[str, float]) -> None:
        def tensor(number: float) -> torch.Tensor:
            return torch.tensor(number, dtype=torch.float64, device="cpu")

        value: Any = tensor(parts.get("epoch", parts.get("step", 0)))
        if series.attribute:
            value = self._module.get_submodule(series.attribute)
        key, size = f"{series.hook}.{series.name}", int(parts.get("size", 1))
        if key in self:
            self.update_metrics(key, value, size)  # Many times quicker than `log`.
        else:
            self.log(
                series.hook,
                series.name,
                value,
                reduce_fx=series.reduction,
                batch_size=size,
                metric_attribute=series.attribute or None,
                **{name: mark in series.switches for name, mark in _SWITCHES.items()},
            )
        if "step" in parts:
            self[key]._forward_cache = tensor(parts["step"])

    def _fits(self, series: _Series) -> bool:
        if series not in self._on_vote:
            taken = sum(len(each.parts()) for each, fits in self._on_vote.items() if fits)
            short = len(series.name_of("epoch").encode()) <= _LONGEST_NAME
            self._on_vote[series] = fits = short and taken + len(series.parts()) <= _MOST_NAMES
            if not short:
                _warn(series, "its name is too long for a vote; shorten it")
            elif not fits:
                _warn(series, "a vote has no room for more values; log those that matter first")
            elif series.attribute and "E" in series.switches:
                _warn(
                    series, "a Metric's state does not travel; log each batch's value as a tensor"
                )
        return self._on_vote[series]

    def _metric_modules(self) -> Iterator[tuple[str, Metric]]:
        return ((n, m) for n, m in self._module.named_modules() if isinstance(m, Metric))


def agree_on(run: Run, results: _ResultCollection, *, on_step: bool) -> None:
    """Makes values that each replica has computed for itself the same on all of them.

    They are written in place, since the Trainer's dicts of metrics share their memory.
    """
    ours = {
        key: value
        for key, result in results.items()
        if not result.has_reset and (value := results._get_cache(result, on_step)) is not None
    }
    agreed = run.agree({key: value.tolist() for key, value in ours.items()})
    for key in ours.keys() & agreed:
        ours[key].copy_(torch.tensor(agreed[key], dtype=torch.float64, device="cpu"))


def _warn(series: _Series, why: str) -> None:
    text = f"self.log({series.name!r}) covers the batches of one replica only, since {why}"
    _mailbox.log(logging.WARNING, text)
