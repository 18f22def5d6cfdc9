"""Saving and resuming that survive a crash at any moment."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from ...checkpoints.lora import BASE_WEIGHTS
from ...compat import RESUMED_EPOCH_DROPS_ITS_SHORT_STEP
from ...errors import UsageError
from ...log import logger
from ...temporary import temporarily
from ..update.optimizer import innermost
from . import store
from .host_copies import state_on_the_host


class Checkpoints(TrainerCallback):
    """As a callback, it makes the loop of a resumed run count as that of an unbroken one."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.resumed: dict[str, Any] = {}
        """The record of the checkpoint that the run goes on from."""
        self._end_of_resumed_epoch: int | None = None

    def choose(
        self, wanted: Any, identity: Callable[[], dict[str, Any]], flags: Callable[[], dict[str, Any]]
    ) -> str | None:
        """The folder to resume from, given one or True. Its run must have had this `identity` and `flags`."""
        args, self.resumed = self._trainer.args, {}
        if args.should_save:
            store.recover(Path(args.output_dir))
        self._trainer.accelerator.wait_for_everyone()
        if not (checkpoint := _newest_in(Path(args.output_dir)) if wanted is True else wanted):
            return None
        if (record := store.read_record(Path(checkpoint))) is None:
            if _is_plain_source(Path(checkpoint), self._trainer.model):
                logger.info("%s holds the model and no training state, so training starts afresh.", checkpoint)
                return None
            raise UsageError(
                f"{checkpoint} is not a whole training checkpoint. Give --resume_from_checkpoint no value, "
                "to take the newest whole one."
            )
        for name, now in flags().items():
            if (then := record.get("flags", {}).get(name, now)) != now:
                change = (
                    "has other weights than the run began with" if name == BASE_WEIGHTS else f"was {then}, not {now}"
                )
                raise UsageError(
                    f"Cannot resume {checkpoint}: {name} {change}. Restore it, or start a new run elsewhere."
                )
        before = record.get("run", {})
        for name, now in identity().items():
            if before.get(name, now) != now and not args.ignore_data_skip:
                raise UsageError(
                    f"Cannot resume {checkpoint}: the {name} has changed from {before[name]} to {now}. Restore it, "
                    "or add --ignore_data_skip to go on from these weights with another order of batches."
                )
        logger.info("Resuming from %s.", checkpoint)
        self.resumed = record
        return str(checkpoint)

    @contextmanager
    def saving(self, run: Path, record: dict[str, Any]) -> Iterator[None]:
        """Around transformers' writing of this step's checkpoint."""
        args, state, wait = self._trainer.args, self._trainer.state, self._trainer.accelerator.wait_for_everyone
        checkpoint = run / f"checkpoint-{state.global_step}"
        try:
            with store.explained_if_unwritable(checkpoint):
                if args.should_save:
                    store.begin(checkpoint)
                wait()
                # transformers would delete older checkpoints before this one is known to be whole.
                with temporarily(args, "save_total_limit", None), self._optimizer_on_the_host():
                    yield
                wait()
                if args.should_save:
                    store.finish(checkpoint, record)
        except UsageError:
            if args.should_save:
                store.abandon(checkpoint)
            raise
        if args.should_save and (args.save_total_limit or 0) > 0:
            store.rotate(run, args.save_total_limit, [checkpoint, Path(state.best_model_checkpoint or run)])
        wait()

    def _optimizer_on_the_host(self) -> AbstractContextManager[Any]:
        args, optimizer = self._trainer.args, innermost(self._trainer.optimizer)
        return state_on_the_host(optimizer) if args.use_habana and not args.is_sharded else nullcontext()

    def with_placeholders(self, batches: list[Any]) -> list[Any]:
        if self._end_of_resumed_epoch and batches:
            return [{}] * (self._trainer.args.gradient_accumulation_steps - len(batches)) + batches
        return batches

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # transformers would give a run that is resumed from its last checkpoint one more step.
        control.should_training_stop |= state.global_step >= state.max_steps
        state.compute_steps(args, state.max_steps)  # When to log, evaluate and save, which it had from the checkpoint.
        in_mid_epoch = (state.epoch or 0) % 1 != 0 and not args.ignore_data_skip
        if RESUMED_EPOCH_DROPS_ITS_SHORT_STEP and in_mid_epoch:
            self._end_of_resumed_epoch = math.ceil(state.epoch)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.epoch = min(state.epoch, self._end_of_resumed_epoch or math.inf)  # Placeholders count as batches.

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._end_of_resumed_epoch = None


def _is_plain_source(folder: Path, model: Any) -> bool:
    """The example scripts of transformers and optimum-habana resume from any model that is a local folder."""
    source = getattr(model, "name_or_path", "")
    is_of_a_run = folder.resolve() in store.checkpoints_in(folder.resolve().parent) or (folder / store.RECORD).exists()
    return bool(source) and folder.resolve() == Path(source).resolve() and not is_of_a_run


def _newest_in(run: Path) -> Path | None:
    newest = None
    for checkpoint in reversed(store.checkpoints_in(run)):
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
        logger.info("%s holds no whole checkpoint, so training starts afresh.", run)
    return newest
