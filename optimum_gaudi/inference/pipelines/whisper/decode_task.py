"""From a buffer of audio to its segments, as the task of one of the decoder's slots."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from ....data.audio.waveforms import Waveform
from ....execution.decoding import Slot
from ....models.whisper.decoding.rules import end_token, first_timestamp
from ....models.whisper.decoding.search import Request, Written
from ...segmenters.speech import AudioBuffer
from ...transcript import Segment, Word
from .fallback import best_attempt
from .spans import Span, spans_of
from .words import entry_frames, words_of

if TYPE_CHECKING:
    from .pipeline import WhisperPipeline

# A window this short is not halved again, whatever the model writes for it.
_SHORTEST_SECONDS = 1
# So much speech after the last timestamp is decoded again. Less is within the timestamps' error.
_UNDECODED_SECONDS = 1
# A segment that opens with less speech left may stay empty.
_LAST_WORD_SECONDS = 0.3


@dataclass
class Prompt:
    """A clip's, for timestamps. Its first window settles the language."""

    tokens: list[int]
    languages: Sequence[int] = ()
    """Those to detect among, if not all."""


@dataclass
class Decoded:
    """What one chunk gave. Texts keep the spaces that the model wrote."""

    segments: list[Segment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    samples: int = 0
    """Those that were not skipped."""
    overflows: list[float] = field(default_factory=list)
    """The times at which the decoder ran out of positions."""


class DecodeTask:
    """Usually one window. What the model leaves unfinished is decoded again, from the end of its last whole segment.

    Where the decoder's positions run out before one segment is whole, the window is shortened.
    """

    def __init__(self, pipeline: "WhisperPipeline", prompt: Prompt, buffer: AudioBuffer) -> None:
        self._pipeline, self._options, self._prompt, self._buffer = pipeline, pipeline.options, prompt, buffer
        model, self._rate, self._window = pipeline.runner.model, pipeline.sampling_rate, pipeline.longest_chunk
        self._tick, self._limit = self._window // model.config.max_source_positions, model.config.max_target_positions
        self._end = end_token(model.generation_config)
        self._first_timestamp = first_timestamp(model.generation_config, model.config.vocab_size)
        self._width, self._latest = self._window, 0.0

    def continued(self, samples: Waveform, is_last: bool, slot: Slot) -> Generator[Request, Written, Decoded]:
        """Adds `samples` to the buffer. Unless `is_last`, what fills no whole window waits for more."""
        self._buffer.extend(samples)
        return self(None, slot, is_last)

    def __call__(
        self, features: Tensor | None, slot: Slot, is_last: bool = True
    ) -> Generator[Request, Written, Decoded]:
        """`features` are those of the first window, if they have been made."""
        buffer, prompt, decoded = self._buffer, self._prompt, Decoded()
        timed, fewest = self._options.timestamps or not buffer.is_whole, self._tick if is_last else self._window
        while len(audio := buffer.samples[: self._window]) >= fewest and buffer.speech_after(buffer.position) != 0:
            audio = audio[: self._quiet_end(audio, self._width)] if self._width < len(audio) else audio
            slot.encode(self._pipeline.features(audio) if features is None else features)
            self._pipeline.batcher.usage.count(1, self._window, len(audio))
            prompt.tokens = slot.with_language(prompt.tokens, prompt.languages)
            request = self._request(len(audio), timed)
            attempt = yield from best_attempt(request, audio, self._options.temperatures, self._decode)
            features, timed = None, True
            if attempt is None:
                buffer.skip(len(audio))
                continue
            spans, covered = self._spans(request, attempt.written, len(audio))
            if attempt.written.is_full and covered == len(audio):
                if len(audio) >= 2 * _SHORTEST_SECONDS * self._rate:
                    self._width = len(audio) * 5 // 8 if request.timestamps else self._width
                    continue
                decoded.overflows.append(buffer.in_clip(buffer.position) / self._rate)
            elif 2 * len(attempt.written.tokens) < self._limit - len(request.context) - len(request.prompt):
                self._width = min(self._width * 3 // 2, self._window)
            needs_words = self._options.word_timestamps or (request.timestamps and buffer.has_long_pause)
            if needs_words and self._pipeline.can_align and spans:
                segments = self._aligned(spans, slot, covered, decoded.words)
            else:
                segments = [self._segment(span, request.timestamps) for span in spans]
            decoded.segments += [Segment(text, start, end, **attempt.figures()) for text, start, end in segments]
            decoded.samples += covered
            buffer.skip(covered)
        decoded.samples += len(audio) * is_last
        return decoded

    def _request(self, length: int, timed: bool) -> Request:
        buffer, prompt = self._buffer, self._prompt.tokens
        request = Request(
            prompt if timed else self._pipeline.untimed(prompt), self._limit, timed, self._pipeline.context
        )
        matches_transformers = buffer.is_whole and len(self._options.temperatures) == 1
        if not timed or matches_transformers or buffer.speech_after(buffer.position + length) != 0:
            return request
        last_word = buffer.end_of_speech - buffer.position - int(_LAST_WORD_SECONDS * self._rate)
        return request._replace(until=self._first_timestamp + last_word // self._tick)

    def _spans(self, request: Request, written: Written, length: int) -> tuple[list[Span], int]:
        """Those with text in a window of `length` samples, and how many samples they settle."""
        spans, unclosed = spans_of(written.tokens, self._first_timestamp, self._tick, length)
        buffer, covered = self._buffer, spans[-1].end if spans else 0
        if request.until:  # No speech runs on beyond the window, but the model may have stopped short of its end.
            speech = buffer.speech_after(buffer.position + covered) or 0
            goes_on = speech >= _UNDECODED_SECONDS * self._rate and not (unclosed and unclosed.tokens)
        else:
            goes_on = unclosed is not None
        if (goes_on or written.is_full) and 0 < covered < length - self._rate // 5:
            covered = min(max(buffer.in_a_pause(buffer.position + covered) - buffer.position, self._tick), length)
        else:
            spans, covered = spans + ([unclosed] if unclosed else []), length
        spoken = (span for span in spans if self._decode(span.tokens).strip())
        return [span._replace(end=min(span.end, covered)) for span in spoken], covered

    def _segment(self, span: Span, timed: bool) -> Segment:
        start, end = self._buffer.position + span.start, self._buffer.position + span.end
        if timed:
            start, end, _ = self._buffer.place(start, end, is_word=False)
        return Segment(self._decode(span.tokens), start / self._rate, end / self._rate)

    def _aligned(self, spans: list[Span], slot: Slot, length: int, words: list[Word]) -> list[Segment]:
        """Segments at the times of their words, and divided at long pauses. The words are added to `words`."""
        buffer, prompt, text, spelled = self._buffer, self._pipeline.untimed(self._prompt.tokens), list[int](), []
        for number, span in enumerate(spans):
            tokens = [token for token in span.tokens if token < self._end]
            spelled += [(number, word) for word in words_of(tokens, self._decode, len(text))]
            text += tokens
        probabilities, affinity = slot.align(prompt, text, max(length // self._tick, 1))
        starts = [buffer.position + frame * self._tick for frame in entry_frames(affinity.numpy())]
        found = []
        for number, word in spelled:
            *times, stretch = buffer.place(starts[word.tokens[0]], starts[word.tokens[-1] + 1], is_word=True)
            start, end = (max(time / self._rate, self._latest) for time in times)
            self._latest = end
            found.append(((number, stretch), Word(word.text, start, end, float(probabilities[word.tokens].mean()))))
        words += [word for _, word in found]
        runs = ([word for _, word in run] for _, run in groupby(found, lambda each: each[0]))
        return [Segment("".join(word.word for word in run), run[0].start, run[-1].end) for run in runs]

    def _quiet_end(self, audio: Waveform, width: int) -> int:
        """The middle of the quietest fifth of a second in the last two fifths of `width` samples."""
        first, span = width * 3 // 5 // self._tick, self._rate // 5 // self._tick
        powers = np.square(audio[: width // self._tick * self._tick]).reshape(-1, self._tick).sum(1)
        return (first + int(np.convolve(powers[first:], np.ones(span), "valid").argmin()) + span // 2) * self._tick

    def _decode(self, tokens: Sequence[int]) -> str:
        text = [token for token in tokens if token < self._first_timestamp]
        return self._pipeline.tokenizer.decode(text, skip_special_tokens=True)
