"""What all pipelines share: their options, and turning clips into the engine's requests."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ...data.audio.decoders import AudioError
from ...data.audio.waveforms import Clip, UnusableClip, Waveform, name_of, sample_count
from ...data.batching.threads import decoding_threads
from ...data.rttm import Diarization, Turn
from ...execution.runner import Runner
from ...log import logger
from ...models.frontend import Frontend
from ..engine.core import Engine
from ..engine.request import Batcher, Request, Stream
from ..options import CHANNELS, DecodingOptions
from ..speakers import channels_of, merged, with_turns
from ..transcript import Transcript

Result = TypeVar("Result")
_Self = TypeVar("_Self", bound="Pipeline[Any]")


class ClipStream(Stream):
    def __init__(self, clip: Clip, pipeline: "Pipeline[Any]") -> None:
        self.clip, self.rate, self.warnings = clip, pipeline.sampling_rate, [*pipeline.warnings]
        self.turns: Sequence[Turn] = ()

    @abstractmethod
    def finish(self, samples: int) -> Any:
        """The result, a dataclass that has yet to get its `warnings`."""

    def result(self, samples: int) -> Any:
        result = self.finish(samples)
        if self.turns:
            result = with_turns(result, self.turns)
        elif type(result) is Transcript and getattr(self.clip, "has_separate_voices", False):
            name = name_of(self.clip)
            self.warnings.append(
                f"The channels of {name} hold different speech, and were mixed. Add --speakers channels."
            )
        return replace(result, warnings=(*self.clip.repairs.values(), *self.warnings, *result.warnings))


class Pipeline(ABC, Generic[Result]):
    """A loaded model with one set of options. `with_options` gives another on the same model and graphs."""

    kind: str
    """Which options it takes."""
    batcher: Batcher
    longest_chunk: int
    """In samples."""
    language: str | None = None
    """The one that was asked for, or that the checkpoint names."""
    measure: Callable[[Any, Sequence[Clip]], object] | None = None
    """Is given the pipeline and the clips of each run first."""
    _diarization: tuple[Any, Diarization | None] = None, None

    def __init__(self, runner: Runner, frontend: Frontend, options: DecodingOptions) -> None:
        self.runner, self.frontend, self.sampling_rate = runner, frontend, frontend.sampling_rate
        self._set(options, None)
        if runner.model.dtype == torch.float32:
            runner.backend.forbid_tf32()
        logger.info(runner.describe(with_loss=False))

    def with_options(self: _Self, options: DecodingOptions, warnings: list[str] | None = None) -> _Self:
        """A hint that cannot be used is refused. Given a list for `warnings`, it is noted there and in each result."""
        (other := copy(self))._set(options, warnings)
        return other

    def configure(self, warnings: list[str] | None) -> None:
        """Check `options`, and make what follows from them."""
        if (place := self.options.speakers) != self._diarization[0]:
            self._diarization = place, None if place is None or place == CHANNELS else Diarization(place)

    @abstractmethod
    def warm_up(self, clips: Sequence[Clip] | None, is_online: bool = False) -> None:
        """Take the weights as they are now, and meet each graph that `clips` need. None stands for any clips."""

    @abstractmethod
    def stream(self, clip: Clip, samples: int) -> ClipStream:
        """For a clip whose header promises so many `samples`."""

    def request(self, clip: Clip) -> Request:
        turns, rows = list[Turn](), self.batcher.rows_for
        try:
            if (diarization := self._diarization[1]) and not isinstance(clip, UnusableClip):
                turns = diarization.turns_of(clip.id, name_of(clip), getattr(clip, "offset", None))
        except AudioError as error:
            clip = UnusableClip(clip.id, str(error))
        (stream := self.stream(clip, samples := self.length_of(clip))).turns = turns
        chunks = 1 if stream.is_sequential else max(math.ceil(samples / self.longest_chunk), 1)
        return Request(stream, clip.blocks(self.sampling_rate), chunks / rows(min(samples, self.longest_chunk)))

    def length_of(self, clip: Clip) -> int:
        with suppress(AudioError):  # Its request will fail with this error.
            return sample_count(clip, self.sampling_rate)
        return 0

    def run(self, clips: Iterable[Clip]) -> Iterator[Result | AudioError]:
        """One result per clip, each as soon as it and all before it are done. An iterator is read as there is room."""
        return self._run_by_channel(clips) if self.options.speakers == CHANNELS else self._run(clips)

    def _run_by_channel(self, clips: Iterable[Clip]) -> Iterator[Any]:
        groups = deque[Sequence[Clip]]()

        def channels(clip: Clip) -> Sequence[Clip]:
            try:
                groups.append([clip] if isinstance(clip, UnusableClip) else channels_of(clip))
            except AudioError as error:
                groups.append([UnusableClip(clip.id, str(error))])
            return groups[-1]

        parts = chain.from_iterable(map(channels, clips))
        for first in (results := self._run(list(parts) if isinstance(clips, Sequence) else parts)):
            outcomes: list[Any] = [first, *islice(results, len(group := groups.popleft()) - 1)]
            try:
                yield next((each for each in outcomes if isinstance(each, AudioError)), None) or merged(
                    group[0], outcomes
                )
            except AudioError as error:
                yield AudioError(str(error))

    def _run(self, clips: Iterable[Clip]) -> Iterator[Result | AudioError]:
        if self.measure is not None:
            self.measure(self, clips := list(clips))
        self.begin(clips if isinstance(clips, Sequence) else None)
        warn_once = lru_cache(1024)(partial(logger.warning, "%s"))
        with closing(Engine(self.batcher, self.runner.exclusive(), self._host_threads(), is_offline=True)) as engine:
            for outcome in engine.run(map(self.request, clips)):
                if isinstance(outcome, Exception) and not isinstance(outcome, AudioError):
                    raise outcome
                for warning in getattr(outcome, "warnings", ()):
                    warn_once(warning)
                yield outcome
                if self.runner.model.training:  # The caller trains between two results.
                    self.begin(None)

    def begin(self, clips: Sequence[Clip] | None, is_online: bool = False) -> None:
        with self.runner.exclusive():
            self.runner.model.eval()
            self.warm_up(clips, is_online)

    def _host_threads(self) -> int:
        return max(decoding_threads(), 1)

    def _set(self, options: DecodingOptions, warnings: list[str] | None) -> None:
        self.given, self.options = options, options.resolved(self.kind, warnings)
        self.configure(warnings)
        self.warnings = tuple(warnings or ())


class Recognizer(Pipeline[Transcript]):
    """A pipeline that writes text."""

    tokenizer: Any

    def spaced_like(self, reference: str, text: str) -> str:
        """`text` as it is to be scored against `reference`."""
        return text

    def tokens_of(self, text: str) -> list[int]:
        """For OpenAI's segments."""
        return []

    def has_word_times_for(self, clip: Clip) -> bool:
        """Whether asking for word times would divide the clip into sentences, and change no text."""
        return False

    @abstractmethod
    def unpadded_inputs(self, excerpts: Sequence[tuple[Clip, Waveform]]) -> list[dict[str, Tensor]]:
        """For each, the inputs of one forward pass that computes what transcribing it would, and on no padding."""

    def _unpadded_length(self, length: int, smallest: int) -> int:
        """Where each new shape costs a compilation, the end is cut off to leave one of a few."""
        if not self.runner.backend.needs_static_shapes or length < smallest:
            return length
        step = smallest << (length // smallest).bit_length() - 1 >> 1
        return length // step * step
