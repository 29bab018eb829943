"""Transformers' Trainer, with the job's steps in place of its loop over epochs."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from torch.utils.data import DataLoader, IterableDataset
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import (
    PREFIX_CHECKPOINT_DIR,
    rotate_checkpoints,
)

from lightship import _mailbox
from lightship._errors import UsageError
from lightship.accelerate import _settings as accelerate_settings
from lightship.torch import _run_directory
from lightship.torch._replica import Replica
from lightship.torch._run import Listener, Run, batches_per_step
from lightship.transformers import _settings
from lightship.transformers._loop import Loop, replaced
from lightship.transformers._roles import Roles

# The other base is a Trainer, whose names the mixin uses.
_Base: Any = object


class TrainerMixin(_Base):  # type: ignore[misc]
    """Puts a subclass of Trainer, such as one of TRL's, in a job. It must be the first base.

        class SFTTrainer(TrainerMixin, trl.SFTTrainer): ...

    The replicas share each step's `gradient_accumulation_steps` batches, so the run is that of one
    process, whichever replicas come and go. docs/transformers.md has the rest.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        bases = cls.__mro__
        if transformers.Trainer in bases[: bases.index(TrainerMixin)]:
            raise UsageError(f"TrainerMixin must come first among the bases of {cls.__name__}")

    def __init__(
        self, *args: Any, lightship: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        """`lightship` has keywords for the Replica, such as `min_replicas`."""
        self.__options = dict(lightship or {})
        self.__run: Run | None = None
        self.__staging: str | None = None
        super().__init__(*args, **kwargs)

    @property
    def replica(self) -> Replica | None:
        """For `record`, `metrics` and the like, once `train` has connected."""
        return self.__run.replica if self.__run else None

    def create_accelerator_and_postprocess(self) -> None:
        _settings.check(self.args)
        super().create_accelerator_and_postprocess()
        accelerate_settings.check(self.accelerator)
        steps = batches_per_step(self.args.gradient_accumulation_steps, self.__options)
        self.args.gradient_accumulation_steps = steps
        if accelerate_settings.is_alone(self.accelerator):
            plain = functools.partial(self.accelerator.prepare_model, evaluation_mode=True)
            self.accelerator.prepare_model = plain

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As Trainer's, but `resume_from_checkpoint=True` starts afresh if there is no checkpoint.

        It raises SystemExit on a replica that is drained, or that has come after the end.
        """
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _last_checkpoint(Path(self.args.output_dir))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: object = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        why = "a job has one run; start a job for each trial"
        accelerate_settings.refuse([(trial is not None, "hyperparameter_search", why)])
        self.accelerator.free_memory()
        loader = self.__training_loader()
        counted = loader
        if isinstance(getattr(loader, "dataset", None), IterableDataset):
            size = loader.batch_size and loader.batch_size * args.world_size
            counted = DataLoader(loader.dataset, size)
        epochs, per_epoch, _, samples, _, _, steps = self.set_initial_training_values(args, counted)
        place = self._init_training_state(steps, per_epoch, epochs, resume_from_checkpoint, None)
        model, loader = self._prepare_for_training(steps, loader, resume_from_checkpoint)
        roles = Roles(self)
        roles.on_primary(False)
        run = self.__run = self.__connect(model, loader, roles)
        if resume_from_checkpoint is not None:
            self.__resume(run, resume_from_checkpoint, *place)
        loop = Loop(self, run, model, ignore_keys_for_eval)
        loop.train(roles.announce_training)
        return self._finalize_training(None, samples, loop.start_time)

    def __training_loader(self) -> Any:
        """A run divides a stream between the ranks by itself, so Accelerate must not."""
        stock = self.accelerator.prepare_data_loader

        def prepare(loader: Any, **options: Any) -> Any:
            streamed = isinstance(loader.dataset, IterableDataset)
            return loader if streamed else stock(loader, **options)

        with replaced(self.accelerator, "prepare_data_loader", prepare):
            return self.get_train_dataloader()

    def __connect(self, model: Any, loader: Any, roles: Roles) -> Run:
        state = {"scheduler": self.lr_scheduler}
        if getattr(self.args, "sync_ref_model", False):  # A callback of TRL's moves it.
            state["reference"] = self.ref_model
        return Run(
            model,
            [self.optimizer.optimizer],
            loader,
            Listener(roles.on_primary, lambda: self.__save(model, late=True, leaving=True)),
            accumulation=self.args.gradient_accumulation_steps,
            state=state,
            scaler=self.accelerator.scaler,
            op="avg",
            options={
                "seed": self.args.seed,
                "sync_buffers": self.args.ddp_broadcast_buffers is not False,
                **self.__options,
            },
        )

    def __resume(self, run: Run, checkpoint: str, epoch: int, batch: int) -> None:
        if not _run_directory.load(run, checkpoint):
            run.progress.step, run.progress.epoch = self.state.global_step, epoch
            run.progress.batch = batch
            if run.epoch_length is None:
                why = "has no place in the stream, which is read from its start"
                _mailbox.log(logging.WARNING, f"{checkpoint} was saved without Lightship and {why}")
        if self.args.ignore_data_skip:
            run.progress.batch = 0

    # Evaluation.

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Every replica evaluates, and all go on with the metrics of the first to finish."""
        output = super().evaluation_loop(*args, **kwargs)
        if self.__run is None:
            return output
        numbers = {k: v for k, v in output.metrics.items() if isinstance(v, int | float)}
        output.metrics.update(self.__run.agree(numbers, about=" ".join(sorted(output.metrics))))
        return output

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        if self.__run is not None:
            self.__run.excuse()
        return super().prediction_step(*args, **kwargs)

    # Checkpoints and heals.

    def _save_checkpoint(self, model: Any, trial: object) -> None:
        if self.__run is None:
            super()._save_checkpoint(model, trial)
            return
        if (best := self.state.best_global_step) and (
            best == self.state.global_step or self.__directory(best).exists()
        ):
            self.state.best_model_checkpoint = str(self.__directory(best))
        late = not self.__run.is_primary
        self.__run.as_primary(lambda: self.__save(model, late=late, leaving=False))

    def _get_output_dir(self, trial: object) -> Any:
        return self.__staging or super()._get_output_dir(trial)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.__staging is None:
            super()._push_from_checkpoint(checkpoint_folder)

    def __directory(self, step: int) -> Path:
        return Path(self._get_output_dir(None), f"{PREFIX_CHECKPOINT_DIR}-{step}")

    def __save(self, model: Any, *, late: bool, leaving: bool) -> None:
        """The callbacks have not heard of a `late` save. One on `leaving` may not be the newest."""
        assert self.__run is not None
        args, best, stock = self.args, self.state.best_model_checkpoint, super()._save_checkpoint

        def write(folder: Path) -> None:
            self.__staging = str(folder.parent)
            try:
                stock(model, None)
            finally:
                self.__staging, self.state.best_model_checkpoint = None, best
            if args.should_save:
                self.state.save_to_json(folder / TRAINER_STATE_NAME)

        directory = self.__directory(self.state.global_step)
        if not _run_directory.save(self.__run, directory, write):
            return
        if args.push_to_hub and not leaving:
            self._push_from_checkpoint(str(directory))
        if args.should_save and not leaving:
            rotate_checkpoints(str(directory.parent), args.save_total_limit, best, use_mtime=True)
        if late:
            self.callback_handler.on_save(args, self.state, self.control)


class Trainer(TrainerMixin, transformers.Trainer):
    """Takes the place of Transformers' own. See `TrainerMixin`."""


def _last_checkpoint(folder: Path) -> str | None:
    """A callback may have made the directory of a save that then never ended."""
    whole = (each.parent for each in folder.glob(f"{PREFIX_CHECKPOINT_DIR}-*/{TRAINER_STATE_NAME}"))
    steps = {int(step): each for each in whole if (step := each.name.partition("-")[2]).isdecimal()}
    return str(steps[max(steps)]) if steps else None
