"""Has `ModelCheckpoint` decide alike on all replicas, and the primary act on it."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightship.lightning._files import Moment
from lightship.lightning._patches import Patches
from lightship.torch._run import Run

# What a ModelCheckpoint's later decisions depend on, besides its state_dict.
_REMEMBERED = (
    "dirpath",
    "_defer_save_until_validation",
    "_last_checkpoint_saved",
    "_last_global_step_saved",
)


class Checkpoints:
    """Every replica runs the callbacks, so that any can take over with the same best and last."""

    def __init__(self, trainer: Trainer, run: Run, patches: Patches) -> None:
        self._trainer = trainer
        self._run = run
        self._callbacks = [
            each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)
        ]
        for callback in self._callbacks:
            link = callback._link_checkpoint
            patches.method(callback, "file_exists", partial(self._exists, callback))
            patches.method(callback, "_link_checkpoint", partial(self._link, link))

    def save_on_leaving(self) -> None:
        """Writes a file that `ckpt_path="last"` finds."""
        folders = [str(each.dirpath) for each in self._callbacks]
        folders.append(os.path.join(self._trainer.default_root_dir, "checkpoints"))
        paths = [each.last_model_path for each in self._callbacks if each.last_model_path]
        paths.append(os.path.join(folders[0], "last-drain.ckpt"))
        self._trainer.save_checkpoint(paths[0], weights_only=False)

    def save(self) -> list[dict[str, Any]]:
        return [{name: getattr(each, name) for name in _REMEMBERED} for each in self._callbacks]

    def load(self, saved: list[Mapping[str, Any]]) -> None:
        for callback, fields in zip(self._callbacks, saved, strict=False):
            vars(callback).update(fields)

    def _exists(self, callback: ModelCheckpoint, path: str, trainer: Trainer) -> bool:
        """The primary may have written the very file for which this replica still seeks a name."""
        taken = any(
            path in (each.best_model_path, each.last_model_path, *each.best_k_models)
            for each in self._callbacks
        )
        exists = callback._fs.exists(path) and (taken or not Moment.of(self._run).has_saved(path))
        return bool(self._run.agree(exists))

    def _link(self, link: Callable[..., None], trainer: Trainer, target: str, path: str) -> None:
        moment = Moment.of(self._run)
        self._run.as_primary(
            lambda: None if moment.is_before(path) else link(trainer, target, path)
        )
