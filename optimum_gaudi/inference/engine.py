"""Taking clips through a model, and giving the results back in input order."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import cache, partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ..data.audio.decoders import AudioError
from ..data.audio.waveforms import Clip, Waveform, sample_count
from ..data.batching.buckets import Shape
from ..data.batching.loading import SpeechDataset
from ..errors import UsageError
from ..execution.decoding import Counts
from ..execution.runner import Runner
from ..log import logger
from ..models.frontend import Frontend

STATIC_ROWS = 8
Result = TypeVar("Result")


@dataclass
class Usage:
    """The work of one call."""

    started: float = field(default_factory=time.perf_counter)
    """After warm-up."""
    real_samples: int = 0
    samples: int = 0
    shapes: set[tuple[int, int]] = field(default_factory=set)
    decoder: Counts = field(default_factory=Counts)

    def count(self, shape: Shape, lengths: Iterable[int]) -> None:
        self.real_samples += sum(lengths)
        self.samples += shape.rows * shape.samples
        self.shapes.add((shape.rows, shape.samples))

    def add(self, other: "Usage") -> None:
        self.real_samples += other.real_samples
        self.samples += other.samples
        self.shapes |= other.shapes
        self.decoder = Counts(*map(sum, zip(astuple(self.decoder), astuple(other.decoder), strict=True)))


class Engine(Generic[Result]):
    longest_row: int
    """In samples."""
    language: str | None = None
    """The one that was asked for."""
    measure: Callable[[Sequence[Clip]], object] | None = None
    """Is given the clips of each call first."""

    def __init__(self, runner: Runner, frontend: Frontend, batch_size: int | None) -> None:
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"The batch size must be at least 1, not {batch_size}.")
        self.runner, self.frontend, self.batch_size = runner, frontend, batch_size
        self.is_static, self.sampling_rate = runner.plan.is_static, frontend.sampling_rate
        self.usage, self._filler_batch = Usage(), SpeechDataset([], frontend).filler_batch
        if runner.model.dtype == torch.float32:
            runner.backend.forbid_tf32()
        logger.info(runner.describe(with_loss=False))

    def run(self, clips: Sequence[Clip]) -> Iterator[Result | AudioError]:
        """One result per clip, each as soon as it and all before it are done. Every header must be readable."""
        lengths = [sample_count(clip, self.sampling_rate) for clip in clips]
        self.runner.model.eval()
        if self.measure is not None:
            self.measure(clips)
        self._prepare(clips, lengths)
        self.usage, warn_once = Usage(), cache(partial(logger.warning, "%s"))
        for result, clip in zip(self._results(clips, lengths), clips, strict=True):
            for repair in clip.repairs.values():
                warn_once(repair)
            yield result

    def spaced_like(self, reference: str, text: str) -> str:
        """`text` as it is to be scored against `reference`."""
        return text

    def unpadded_inputs(self, excerpts: Sequence[tuple[Clip, Waveform]]) -> list[dict[str, Tensor]]:
        """For each, the inputs of one forward pass that computes what transcribing it would, and on no padding."""
        raise NotImplementedError

    def _unpadded_length(self, length: int, smallest: int) -> int:
        """Where each new shape costs a compilation, the end is cut off to leave one of a few."""
        if not self.runner.backend.needs_static_shapes or length < smallest:
            return length
        rung = smallest << (length // smallest).bit_length() - 1 >> 1
        return length // rung * rung

    def _prepare(self, clips: Sequence[Clip], lengths: Sequence[int]) -> None:
        """Choose the shapes for clips of these lengths, and warm them up."""
        raise NotImplementedError

    def _results(self, clips: Sequence[Clip], lengths: Sequence[int]) -> Iterator[Result | AudioError]:
        raise NotImplementedError
