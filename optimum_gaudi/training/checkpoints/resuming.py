"""Saving and resuming that survive a crash at any moment."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import Trainer, TrainerCallback

from ...compat import RESUMED_EPOCH_DROPS_ITS_SHORT_STEP
from ...errors import UsageError
from ...log import logger
from ..temporary import temporarily
from . import store
from .termination import TerminationCallback


class _ResumeCallback(TrainerCallback):
    """Makes the loop of a resumed run count as that of an unbroken one."""

    end_of_resumed_epoch: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # transformers would give a run that is resumed from its last checkpoint one more step.
        control.should_training_stop |= state.global_step >= state.max_steps
        in_mid_epoch = (state.epoch or 0) % 1 != 0 and not args.ignore_data_skip
        if RESUMED_EPOCH_DROPS_ITS_SHORT_STEP and in_mid_epoch:
            self.end_of_resumed_epoch = math.ceil(state.epoch)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch = min(state.epoch, self.end_of_resumed_epoch or math.inf)  # Placeholders count as batches.

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self.end_of_resumed_epoch = None


class ResumableTrainer(Trainer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._termination = TerminationCallback(lambda: self.accelerator)
        self._resume = _ResumeCallback()
        self.add_callback(self._resume)
        self.add_callback(self._termination)
        self._resumed_record: dict[str, Any] = {}

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As in transformers, but True resumes from the newest whole checkpoint, or starts afresh if there is none."""
        if self.args.should_save:
            store.recover(Path(self.args.output_dir))
        self.accelerator.wait_for_everyone()
        checkpoint = self._choose_checkpoint(resume_from_checkpoint) if resume_from_checkpoint else None
        self._resumed_record = self._checked_record(checkpoint) if checkpoint else {}
        with self._termination.listening():
            return super().train(checkpoint and str(checkpoint), *args, **kwargs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        """The micro-batches of one optimizer step. An empty one only holds a place."""
        if self.control.should_training_stop:
            return [], None
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self._resume.end_of_resumed_epoch and batches:
            batches = [{}] * (self.args.gradient_accumulation_steps - len(batches)) + batches
        return batches, count

    def _run_identity(self) -> dict[str, Any]:
        """What must stay as it is for a resumed run to see the batches that an unbroken one would."""
        args, dataset = self.args, self.train_dataset
        return {
            "world size": args.world_size,
            "corpus": f"{len(dataset)} examples" if hasattr(dataset, "__len__") else "a stream",
            "batch size": args.per_device_train_batch_size,
            "gradient accumulation": args.gradient_accumulation_steps,
            "seed": args.seed if args.data_seed is None else args.data_seed,
        }

    def _notes_for_checkpoint(self) -> dict[str, Any]:
        """What `_resumed_record` will hold. Every rank calls it."""
        return {"run": self._run_identity()}

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run = Path(self._get_output_dir(trial=trial))
        checkpoint, notes = run / f"checkpoint-{self.state.global_step}", self._notes_for_checkpoint()
        writes = self.args.should_save
        try:
            with store.explained_if_unwritable(checkpoint):
                if writes:
                    store.begin(checkpoint)
                self.accelerator.wait_for_everyone()
                # transformers would delete older checkpoints before this one is known to be whole.
                with temporarily(self.args, "save_total_limit", None):
                    super()._save_checkpoint(model, trial)
                self.accelerator.wait_for_everyone()
                if writes:
                    store.finish(checkpoint, notes)
        except UsageError:
            if writes:
                store.abandon(checkpoint)
            raise
        if writes and (self.args.save_total_limit or 0) > 0:
            store.rotate(run, self.args.save_total_limit, [checkpoint, Path(self.state.best_model_checkpoint or run)])
        self.accelerator.wait_for_everyone()

    def _choose_checkpoint(self, wanted: str | os.PathLike[str] | bool) -> Path | None:
        if not isinstance(wanted, bool):
            return Path(wanted)
        newest = None
        for checkpoint in reversed(store.checkpoints_in(Path(self.args.output_dir))):
            if store.read_record(checkpoint) is not None:
                newest = checkpoint
                break
            logger.warning("%s is not whole, so it is passed over.", checkpoint)
        if len(seen := set(gather_object([newest.name if newest else "none"]))) > 1:
            raise UsageError(
                f"The ranks see different newest checkpoints ({', '.join(sorted(seen))}). Put --output_dir on a "
                "shared disk, or name a checkpoint that every host has."
            )
        if newest is None:
            logger.info("%s holds no whole checkpoint, so training starts afresh.", self.args.output_dir)
        return newest

    def _checked_record(self, checkpoint: Path) -> dict[str, Any]:
        if (record := store.read_record(checkpoint)) is None:
            raise UsageError(
                f"{checkpoint} is not a whole training checkpoint. Give --resume_from_checkpoint no value, "
                "to take the newest whole one."
            )
        before = record.get("run", {})
        for name, now in self._run_identity().items():
            if before.get(name, now) != now and not self.args.ignore_data_skip:
                raise UsageError(
                    f"Cannot resume {checkpoint}: the {name} has changed from {before[name]} to {now}. Restore it, "
                    "or add --ignore_data_skip to go on from these weights with another order of batches."
                )
        logger.info("Resuming from %s.", checkpoint)
        return record
