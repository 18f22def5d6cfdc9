"""A clip as the engine's request has it, and what a pipeline's streams share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...data.audio.waveforms import Clip, Waveform, name_of, sample_count
from ...data.utterance import Utterance
from ..engine.request import Stream
from ..speakers import with_turns
from ..transcript import Transcript

Then = Callable[[Any, Any], Any]
"""Makes something else of a clip and its result."""


class ClipStream(Stream):
    then: Then | None = None

    def __init__(self, clip: Clip, pipeline: Any) -> None:
        self.clip, self.rate, self.warnings = clip, pipeline.sampling_rate, [*pipeline.warnings]
        self._turns = pipeline.turns_of(clip)

    @abstractmethod
    def finish(self, samples: int) -> Any:
        """The result, a dataclass that has yet to get its `warnings`."""

    def result(self, samples: int) -> Any:
        result = self.finish(samples)
        if self._turns:
            result = with_turns(result, self._turns)
        elif type(result) is Transcript and getattr(self.clip, "has_separate_voices", False):
            name = name_of(self.clip)
            self.warnings.append(
                f"The channels of {name} hold different speech, and were mixed. Add --speakers channels."
            )
        result = replace(result, warnings=(*self.clip.repairs.values(), *self.warnings, *result.warnings))
        return self.then(self.clip, result) if self.then else result


@dataclass(slots=True)
class ClipSource:
    """The clip is named by its place in a list, so that a worker which inherited the list needs no copy."""

    pipeline: Any
    clips: Sequence[Clip]
    index: int = 0
    then: Then | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        origin = self.pipeline.origin
        return _on_a_worker, (origin or (self.pipeline,), self.clips, self.index, self.then)

    @property
    def clip(self) -> Clip:
        return self.clips[self.index]

    @property
    def name(self) -> str:
        return name_of(self.clip)

    @property
    def seconds(self) -> float:
        return (self.clip.learned.duration or 0) if isinstance(self.clip, Utterance) else self.clip.duration

    @property
    def learned(self) -> Any:
        return tuple(self.clip.learned) if isinstance(self.clip, Utterance) else None

    @learned.setter
    def learned(self, value: Any) -> None:
        if isinstance(self.clip, Utterance):
            self.clip.learned = value

    def open(self) -> tuple[Stream, Iterator[Waveform]]:
        clip, rate = self.clip, self.pipeline.sampling_rate
        (stream := self.pipeline.stream(clip, sample_count(clip, rate))).then = self.then
        return stream, clip.blocks(rate)

    def new_task(self) -> Any:
        return self.pipeline.new_task(self.clip)


def _on_a_worker(origin: tuple[Any, ...], *rest: Any) -> ClipSource:
    pipeline, *options = origin
    return ClipSource(pipeline.with_options(*options) if options else pipeline, *rest)
