"""A recipe's batches from a stream. Its passes are the epochs, and a checkpoint holds its position."""

import math
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from accelerate.utils import gather_object
from torch.utils.data import DataLoader, IterableDataset

from ...checkpoints.identity import digest_of_all
from ...data.batching.buckets import Shape
from ...data.batching.loader import Batch, made
from ...data.batching.loading import SpeechDataset
from ...data.hosts import host_pool
from ...data.streams.stream import Mixture, Position, Step, Stream
from ...data.streams.tally import Tally
from ...errors import UsageError
from ...log import logger
from ...temporary import temporarily
from ..device import Device
from .caller import CallerBatches
from .planned import PlannedBatches
from .task import Task

_FORMAT = 1


class _Feed(IterableDataset[Batch]):
    """Each epoch of transformers' loop goes on where the last one stopped."""

    def __init__(self, batches: Generator[Batch, None, None]) -> None:
        self._batches, self.close, self.waited = batches, batches.close, 0.0

    def __iter__(self) -> Iterator[Batch]:
        while True:
            asked, batch = time.perf_counter(), next(self._batches, None)
            self.waited += time.perf_counter() - asked
            if batch is None:
                return
            yield batch


class StreamedBatches(PlannedBatches):
    """How many steps a pass has shows only at its end. So the schedule follows a guess, and the run the passes."""

    def __init__(self, trainer: Any, device: Device, task: Task, mixture: Mixture) -> None:
        super().__init__(trainer, device, task)
        self._mixture, self._real_samples, self._padded_samples = mixture, 0, 0
        self._clips_per_pass = sum(source.count or math.inf for source in mixture.sources)
        args = self.args
        batches = args.world_size * args.gradient_accumulation_steps
        self._steps_per_pass = mixture.batches_per_pass and math.ceil(mixture.batches_per_pass / batches)
        if args.max_steps <= 0 and not self._steps_per_pass:
            raise UsageError("The size of a streamed dataset is not known, so its epochs are not. Set --max_steps.")
        follows_passes = args.max_steps <= 0 and mixture.weights is None and args.num_train_epochs % 1 == 0
        self._passes = args.num_train_epochs if follows_passes else math.inf

    def identity(self) -> dict[str, Any]:
        identity, mixture = CallerBatches.identity(self), self._mixture
        del identity["world size"], identity["batch size"]
        shards = [ascii((shard.name, shard.size or shard.count)) for each in mixture.sources for shard in each.shards]
        return identity | {
            "corpus": f"a stream of {len(shards)} shards (digest {digest_of_all(shards)[:12]})",
            "bucket plan": f"[{', '.join('x'.join(map(str, shape)) for shape in mixture.shapes)}]",
            "list of weights": mixture.weights and list(mixture.weights),
            "shuffle buffer": mixture.buffer,
        }

    @contextmanager
    def training(self, resumed: Mapping[str, Any]) -> Iterator[None]:
        args, saved = self.args, None if self.args.ignore_data_skip else resumed.get("stream")
        layout = args.process_index, args.world_size, args.gradient_accumulation_steps
        self._stream = Stream(self._mixture, self.identity()["seed"], *layout, lambda own: gather_object([own]))
        self._epoch, self._planned = 0.0, math.ceil(args.num_train_epochs * (self._steps_per_pass or 0))
        if saved:
            self._resume(saved)
        self._position, self._ends_a_pass = self._stream.start, False
        with (
            super().training(resumed),
            temporarily(args, "ignore_data_skip", True),  # There is nothing to skip.
            temporarily(args, "max_steps", args.max_steps if args.max_steps > 0 else self._planned),
        ):
            yield

    def begin(self) -> None:
        self._follow_the_passes(self.trainer.state.global_step)

    def record(self) -> dict[str, Any]:
        own = {"epoch": self._epoch, "step": self.trainer.state.global_step, "planned_steps": self._planned}
        own |= {"epochs": self.args.num_train_epochs, **asdict(self._position)}
        return super().record() | {"stream": {"format": _FORMAT} | own | {"lanes": gather_object([own["lanes"]])}}

    def training_loader(self, stock: Any) -> Any:
        self._feed, pins = _Feed(self._batches()), self.args.dataloader_pin_memory
        # A generator of its own, or starting an epoch would advance the one that drives dropout.
        return DataLoader(self._feed, None, collate_fn=dict, pin_memory=pins, generator=torch.Generator())

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The stream knows its own pass."""

    def for_training(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if step := inputs.get("step"):
            self._ends_a_pass, self._position = step.after.passes > self._position.passes, step.after
            self._epoch = step.after.passes + min(step.clips_of_pass / self._clips_per_pass, 0.999)
            self._real_samples += sum(step.dataset.lengths)
            self._padded_samples += len(step.slots) * step.slots[0].shape.samples
            self.task.on_left_out([loss.finding for loss in step.lost])
            self._follow_the_passes(self.trainer.state.global_step + 1)
        return super().for_training(inputs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._mixture.weights is not None and self._steps_per_pass:
            self._epoch = state.global_step / self._steps_per_pass
            self._ends_a_pass = state.global_step % self._steps_per_pass == 0
        state.epoch = self._epoch
        control.should_epoch_stop |= self._ends_a_pass

    def _follow_the_passes(self, step: int) -> None:
        if self._passes < math.inf:
            has_ended = self._position.passes >= self._passes
            self.trainer.state.max_steps = step if has_ended else max(self._planned, step + 1)

    def _resume(self, saved: Mapping[str, Any]) -> None:
        if saved["format"] > _FORMAT:
            raise UsageError("The checkpoint's stream was written by a newer release of optimum_gaudi. Upgrade it.")
        own: Any = {name: saved[name] for name in Position.__dataclass_fields__}
        self._stream.resume(Position(**own | {"tally": Tally(**saved["tally"])}), saved["lanes"])
        self._epoch, ranks = saved["epoch"], len(saved["lanes"])
        if ranks != self.args.world_size:
            logger.warning(
                "The run had %d ranks and has %d now, so the order of its batches differs from here on. "
                "The clips of its latest buffer are trained on again, and none is left out.",
                ranks,
                self.args.world_size,
            )
        left = math.ceil((self.args.num_train_epochs - self._epoch) * (self._steps_per_pass or 0))
        is_same = (ranks, saved["epochs"]) == (self.args.world_size, self.args.num_train_epochs)
        self._planned = saved["planned_steps"] if is_same else saved["step"] + max(left, 1)

    def _batches(self) -> Generator[Batch, None, None]:
        sample, workers = self.trainer.train_dataset, self._workers
        shared = [sample.frontend, *(vars(sample.augmentation)[x] for x in ("noises", "rooms") if sample.augmentation)]
        # The ranks meet whenever a round is begun, so all must look equally far ahead.
        ahead = 2 * max(gather_object([workers]))
        with (
            closing(host_pool(workers, [self._mixture.admission, *shared])) as pool,
            closing(self._stream.steps(pool, self._passes)) as steps,
        ):
            for step, batch in made(pool, steps, lambda step: (step.dataset, step.slots), ahead):
                yield batch | {"step": step}

    def _dataset_of(self, batch: Mapping[str, Any]) -> SpeechDataset:
        step: Step | None = batch.get("step")
        return step.dataset if step else self.trainer.train_dataset

    def _shapes(self) -> Sequence[Shape]:
        return self._mixture.shapes

    def _padding(self) -> float:
        real, padded = map(sum, zip(*gather_object([(self._real_samples, self._padded_samples)]), strict=True))
        return 1 - real / padded if padded else 0.0
