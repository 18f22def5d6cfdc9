"""What all pipelines share: their options, and turning clips into the engine's requests."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, suppress
from copy import copy
from functools import lru_cache, partial
from itertools import chain, islice
from operator import length_hint
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ...data.audio.decoders import AudioError
from ...data.audio.waveforms import Clip, UnusableClip, Waveform, name_of, sample_count
from ...data.hosts import host_pool
from ...data.rttm import Diarization, Turn
from ...execution.runner import Runner
from ...log import logger
from ...models.frontend import Frontend
from ...workers.cores import MOST_WORKERS, default_workers, own_cores
from ...workers.pool import Pool
from ..engine.core import Engine
from ..engine.replicas import with_replicas
from ..engine.request import Request
from ..options import CHANNELS, DecodingOptions
from ..speakers import channels_of, merged
from ..transcript import Transcript
from .sources import ClipSource, ClipStream, Then

Result = TypeVar("Result")
_Self = TypeVar("_Self", bound="Pipeline[Any]")
# In a call from Python, a process with fewer would not pay for its start. A job takes seconds to start in any case.
_CLIPS_PER_PROCESS = 64
_CPU_CORES_PER_HOST_WORKER = 16
_UNREAD_BATCHES = 0.5  # What a clip counts as until its header is read.


class Pipeline(ABC, Generic[Result]):
    """A loaded model with one set of options. `with_options` gives another on the same model and graphs."""

    kind: str
    """Which options it takes."""
    batcher: Any
    longest_chunk: int
    """In samples."""
    language: str | None = None
    """The one that was asked for, or that the checkpoint names."""
    measure: Callable[[Any, Sequence[Clip]], object] | None = None
    """Is given the pipeline and the clips of each run first."""
    workers: int | None = None
    """As the option."""
    is_sequential = False
    """Whether a chunk must wait until the device has finished the one before it."""
    origin: tuple[Any, ...] | None = None
    """For a client's options, which no worker has inherited: a pipeline, and the arguments of its `with_options`."""
    _diarization: tuple[Any, Diarization | None] = None, None

    def __init__(self, runner: Runner, frontend: Frontend, options: DecodingOptions) -> None:
        self.runner, self.frontend, self.sampling_rate = runner, frontend, frontend.sampling_rate
        self._set(options, None)
        if runner.model.dtype == torch.float32:
            runner.backend.forbid_tf32()
        logger.info(runner.describe(with_loss=False))

    def with_options(self: _Self, options: DecodingOptions, warnings: list[str] | None = None) -> _Self:
        """A hint that cannot be used is refused. Given a list for `warnings`, it is noted there and in each result."""
        (other := copy(self)).origin = None if warnings is None else (self, options, [*warnings])
        other._set(options, warnings)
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
        """On a host worker, for a clip whose header promises so many `samples`."""

    @abstractmethod
    def new_task(self, clip: Clip) -> Any:
        """What the batcher is to do with the clip's chunks."""

    def turns_of(self, clip: Clip) -> Sequence[Turn]:
        if (diarization := self._diarization[1]) and not isinstance(clip, UnusableClip):
            return diarization.turns_of(clip.id, name_of(clip), getattr(clip, "offset", None))
        return ()

    def request(self, clip: Clip) -> Request:
        return self._request(ClipSource(self, [clip]))

    def _request(self, source: ClipSource) -> Request:
        """It reads no header, which is a worker's job."""
        samples = math.ceil(source.seconds * self.sampling_rate)
        chunks = 1 if self.is_sequential else math.ceil(samples / self.longest_chunk)
        batches = chunks / self.batcher.rows_for(min(samples, self.longest_chunk)) if samples else _UNREAD_BATCHES
        return Request(source, batches, self.is_sequential)

    def length_of(self, clip: Clip) -> int:
        with suppress(AudioError):  # Its request will fail with this error.
            return sample_count(clip, self.sampling_rate)
        return 0

    def run(self, clips: Iterable[Clip], then: Then | None = None) -> Generator[Any, None, None]:
        """A result or an AudioError per clip, each once it and all before it are done. An iterator is read lazily.

        A job gives `then`, which runs on the host workers. What it returns has the result's `warnings`.
        """
        warn_once, by_channel = lru_cache(1024)(partial(logger.warning, "%s")), self.options.speakers == CHANNELS
        count = length_hint(clips, _CLIPS_PER_PROCESS * MOST_WORKERS)
        usual = min(default_workers(), count * (count > 1) if then else count // _CLIPS_PER_PROCESS)
        workers = usual if self.workers is None else self.workers
        if self.runner.backend.is_synchronous:  # The model needs the cores, and leaves the hosts little to do.
            workers = math.ceil(workers / _CPU_CORES_PER_HOST_WORKER)
        with closing((self._run_by_channel if by_channel else self._run)(clips, then, workers)) as outcomes:
            for outcome in outcomes:
                for warning in getattr(outcome, "warnings", ()):
                    warn_once(warning)
                yield outcome

    def hosts(self, workers: int, inherited: Sequence[object], readings: object) -> Pool:
        return host_pool(workers, [self, readings, *filter(None, inherited)], self._host_threads())

    def _run_by_channel(self, clips: Iterable[Clip], then: Then | None, workers: int) -> Generator[Any, None, None]:
        groups = deque[tuple[Clip, Sequence[Clip]]]()

        def channels(clip: Clip) -> Sequence[Clip]:
            try:
                groups.append((clip, [clip] if isinstance(clip, UnusableClip) else channels_of(clip)))
            except AudioError as error:
                groups.append((clip, [UnusableClip(clip.id, str(error))]))
            return groups[-1][1]

        parts = chain.from_iterable(map(channels, clips))
        results = self._run(list(parts) if isinstance(clips, Sequence) else parts, None, workers)
        with closing(results):
            for first in results:
                clip, group = groups.popleft()
                outcomes: list[Any] = [first, *islice(results, len(group) - 1)]
                result: Any = next((each for each in outcomes if isinstance(each, AudioError)), None)
                if result is None:
                    try:
                        result = then(clip, merged(clip, outcomes)) if then else merged(clip, outcomes)
                    except AudioError as error:
                        result = AudioError(str(error))
                yield result

    def _run(self, clips: Iterable[Clip], then: Then | None, workers: int) -> Generator[Any, None, None]:
        if self.measure is not None:
            self.measure(self, clips := list(clips))
        known = clips if isinstance(clips, Sequence) else None
        self.begin(known)
        if known is None:
            sources = (ClipSource(self, [clip], 0, then) for clip in clips)
        else:
            sources = (ClipSource(self, known, index, then) for index in range(len(known)))
        hosts = partial(self.hosts, workers if known is None else min(workers, len(known)), [known, then])
        with (
            with_replicas(self.batcher, self.runner, self.workers, [self]) as batcher,
            closing(Engine(batcher, self.runner.exclusive(), hosts, is_offline=True)) as engine,
        ):
            for outcome in engine.run(map(self._request, sources)):
                if isinstance(outcome, Exception) and not isinstance(outcome, AudioError):
                    raise outcome
                yield outcome
                if self.runner.model.training:  # The caller trains between two results.
                    batcher.drain()
                    self.begin(None)

    def begin(self, clips: Sequence[Clip] | None, is_online: bool = False) -> None:
        with self.runner.exclusive():
            self.runner.model.eval()
            self.warm_up(clips, is_online)

    def _host_threads(self) -> int:
        """Where there are no processes."""
        return own_cores()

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

    def options_for_drafts(self, language: str | None) -> DecodingOptions:
        """For a quick look at unfinished speech, with word times. The speaker's last turn was in that `language`."""
        return self.given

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
