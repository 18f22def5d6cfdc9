"""From a buffer of audio to its segments, as the task of one of the decoder's slots."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ....data.audio.waveforms import Waveform
from ....execution.decoding import Slot
from ....models.whisper.decoding.rules import end_token, timestamp_tokens
from ....models.whisper.decoding.search import Request, Written
from ...segmenters.speech import AudioBuffer, SpeechChunk
from ...transcript import Segment, Word
from .coverage import Gap, gap_between, is_long, is_scant, parts_around
from .fallback import best_attempt
from .languages import Prompts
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
class Decoded:
    """What one chunk gave. Texts keep the spaces that the model wrote."""

    segments: list[Segment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    samples: int = 0
    """Those that were not skipped."""
    problems: list[str] = field(default_factory=list)
    """Sentences with {} for the clip's name."""

    def add(self, other: "Decoded") -> None:
        for name, value in vars(other).items():
            vars(self)[name] += value


class _Aligned(NamedTuple):
    tokens: list[list[int]]
    """The text of each span."""
    probabilities: Tensor
    affinity: NDArray[Any]
    entries: list[int]
    """The position in the buffer at which each token begins, and then the end of the text."""


Decoding = Generator[Request, Written, Decoded]


class DecodeTask:
    """Usually one window. What the model leaves unfinished is decoded again, from the end of its last whole segment.

    Where the decoder's positions run out before one segment is whole, the window is shortened. Where the language
    changes, or the text leaves out some of the speech, the window is divided, and each part gets a task of its own.
    """

    def __init__(self, pipeline: "WhisperPipeline", prompts: Prompts, buffer: AudioBuffer, hinted: bool = True) -> None:
        """Unless `hinted`, the prompt and the hotwords are left out."""
        self._pipeline, self._options, self._prompts, self._buffer = pipeline, pipeline.options, prompts, buffer
        model, self._rate, self._window = pipeline.runner.model, pipeline.sampling_rate, pipeline.longest_chunk
        self._tick, self._limit = self._window // model.config.max_source_positions, model.config.max_target_positions
        self._end, self._timestamps = end_token(model.generation_config), timestamp_tokens(model)
        self._width, self._latest, self._prompt = self._window, 0.0, prompts.tokens
        self._context = pipeline.context if hinted else ()
        self._is_unjudged = buffer.is_whole and len(self._options.temperatures) == 1
        """If so, its tokens are those of transformers."""

    def continued(self, samples: Waveform, is_last: bool, slot: Slot) -> Decoding:
        """Adds `samples` to the buffer. Unless `is_last`, what fills no whole window waits for more."""
        self._buffer.extend(samples)
        return self(None, slot, is_last)

    def __call__(self, features: Tensor | None, slot: Slot, is_last: bool = True) -> Decoding:
        """`features` are those of the first window, if they have been made."""
        buffer, decoded, detects = self._buffer, Decoded(), self._prompts.detects
        timed, fewest = self._options.timestamps or not buffer.is_whole, self._tick if is_last else self._window
        while len(audio := buffer.samples[: self._window]) >= fewest and buffer.speech_after(buffer.position) != 0:
            audio = audio[: self._quiet_end(audio, self._width)] if self._width < len(audio) else audio
            self._encode(slot, audio, features)
            if detects and isinstance(buffer, SpeechChunk):
                runs, detects = self._prompts.of_chunk(slot, buffer, self._tick, partial(self._encode, slot)), False
                if len(runs) > 1:
                    parts = [(start, end, self._prompts.prompt(language), True) for start, end, language in runs]
                    return (yield from self._in_parts(buffer, parts, slot))
                self._prompt = self._prompts.prompt(runs[0][2])
            elif detects:
                self._prompt = self._prompts.prompt(self._prompts.of_window(slot, len(audio)))
            decoded.add((yield from self._decode_window(audio, timed, slot)))
            features, timed = None, True
        decoded.samples += len(audio) * is_last
        return decoded

    def _decode_window(self, audio: Waveform, timed: bool, slot: Slot) -> Decoding:
        """Moves the buffer on by what is settled, which is nothing if the window is to be tried in another way."""
        buffer, request, decoded = self._buffer, self._request(len(audio), timed), Decoded()
        chunk = buffer if isinstance(buffer, SpeechChunk) and not self._is_unjudged else None
        start, end = buffer.position, buffer.position + len(audio)
        halves = parts_around(chunk, start, end, None) if chunk and len(self._options.temperatures) > 1 else []
        attempt = yield from best_attempt(request, audio, self._options.temperatures, self._decode, len(halves) > 1)
        if attempt is None:
            buffer.skip(len(audio))
            return Decoded(problems=self._unwritten(chunk, (start, end)) if chunk else [])
        if chunk and len(halves) > 1 and attempt.is_repetitive:
            return (yield from self._again(chunk, halves, slot))
        spans, covered = self._spans(request, attempt.written, len(audio))
        if attempt.written.is_full and covered == len(audio):
            if len(audio) >= 2 * _SHORTEST_SECONDS * self._rate:
                self._width = len(audio) * 5 // 8 if request.timestamps else self._width
                return decoded
            place = f"At {buffer.in_clip(start) / self._rate:.1f} s of {{}}"
            decoded.problems.append(f"{place}, Whisper wrote until it had no room left. Check that text.")
        elif 2 * len(attempt.written.tokens) < self._limit - len(request.context) - len(request.prompt):
            self._width = min(self._width * 3 // 2, self._window)

        needs_words = self._pipeline.wants_words or (timed and buffer.has_long_pause)
        is_checked = chunk is not None and gap_between(chunk, [(start, start + covered)]) is not None
        aligns = self._pipeline.can_align and spans and (needs_words or is_checked)
        aligned = self._align(spans, slot, covered) if aligns else None
        if chunk and is_checked and not (aligned or timed) and is_scant(chunk, self._decode(attempt.written.tokens)):
            return decoded
        if chunk and (gap := gap_between(chunk, self._stretches(spans, aligned, covered))):
            if len(parts := parts_around(chunk, start, start + covered, gap)) > 1 or self._context:
                return (yield from self._again(chunk, parts, slot))
            if not timed:
                return decoded
            decoded.problems += self._unwritten(chunk, gap) if is_long(chunk, gap) or not spans else []

        if aligned and needs_words:
            segments = self._timed_by_words(aligned, decoded.words)
        else:
            segments = [self._segment(span, timed) for span in spans]
        attributes = {"language": self._pipeline.language_in(self._prompt), **attempt.figures()}
        decoded.segments, decoded.samples = [segment._replace(**attributes) for segment in segments], covered
        buffer.skip(covered)
        return decoded

    def _again(self, chunk: SpeechChunk, parts: Sequence[tuple[int, int, bool]], slot: Slot) -> Decoding:
        """The part that was left out goes without the hints, which may have passed for its text."""
        chunk.skip(parts[-1][1] - chunk.position)
        return self._in_parts(chunk, [(start, end, self._prompt, not is_lost) for start, end, is_lost in parts], slot)

    def _in_parts(self, chunk: SpeechChunk, parts: Sequence[tuple[int, int, list[int], bool]], slot: Slot) -> Decoding:
        """Each part has its start, its end, its prompt, and whether it keeps the hints."""
        decoded = Decoded()
        for start, end, prompt, hinted in parts:
            if part := chunk.part(start, end):
                task = DecodeTask(self._pipeline, Prompts(prompt), part, hinted and bool(self._context))
                decoded.add((yield from task(None, slot)))
        return decoded

    def _stretches(self, spans: list[Span], aligned: _Aligned | None, length: int) -> list[Gap]:
        """Those of the window that have one token, or lie between its segments."""
        start = self._buffer.position
        if aligned:
            return list(pairwise([*aligned.entries, start + length]))
        edges = [start, *(start + edge for span in spans for edge in span[:2]), start + length]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _unwritten(self, chunk: SpeechChunk, gap: Gap) -> list[str]:
        first, last = (chunk.place(edge, edge + 1, lambda *_: 0)[0] / self._rate for edge in gap)
        return [f"From {first:.1f} to {last:.1f} s, {{}} sounds like speech, but Whisper found no words. Listen to it."]

    def _encode(self, slot: Slot, audio: Waveform, features: Tensor | None = None) -> None:
        slot.encode(self._pipeline.features(audio) if features is None else features)
        self._pipeline.batcher.usage.count(1, self._window, len(audio))

    def _request(self, length: int, timed: bool) -> Request:
        buffer, prompt = self._buffer, self._prompt if timed else self._pipeline.untimed(self._prompt)
        request = Request(prompt, self._limit, timed, self._context)
        if not timed or self._is_unjudged or buffer.speech_after(buffer.position + length) != 0:
            return request
        last_word = buffer.end_of_speech - buffer.position - int(_LAST_WORD_SECONDS * self._rate)
        return request._replace(until=self._timestamps.start + last_word // self._tick)

    def _spans(self, request: Request, written: Written, length: int) -> tuple[list[Span], int]:
        """Those with text in a window of `length` samples, and how many samples they settle."""
        spans, unclosed = spans_of(written.tokens, self._timestamps, self._tick, length)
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
            start, end, _ = self._buffer.place(start, end)
        return Segment(self._decode(span.tokens), start / self._rate, end / self._rate)

    def _align(self, spans: list[Span], slot: Slot, length: int) -> _Aligned:
        tokens = [[token for token in span.tokens if not self._end <= token < self._timestamps.stop] for span in spans]
        text, prompt = [token for some in tokens for token in some], self._pipeline.untimed(self._prompt)
        probabilities, affinity = slot.align(prompt, text, max(length // self._tick, 1), self._pipeline.wants_words)
        entries = [self._buffer.position + frame * self._tick for frame in entry_frames(affinity.numpy())]
        return _Aligned(tokens, probabilities, affinity.numpy(), entries)

    def _timed_by_words(self, aligned: _Aligned, words: list[Word]) -> list[Segment]:
        """Segments at the times of their words, and divided at long pauses. The words are added to `words`."""

        def weigh(rows: list[int], start: int, end: int) -> float:
            first, last = ((edge - self._buffer.position) // self._tick for edge in (start, end))
            return float(np.square(aligned.affinity[rows, first:last].clip(0)).sum())

        found, offset = [], 0
        for number, tokens in enumerate(aligned.tokens):
            for text, rows in words_of(tokens, self._decode, offset):
                edges = aligned.entries[rows[0]], aligned.entries[rows[-1] + 1]
                *times, stretch = self._buffer.place(*edges, partial(weigh, rows))
                start, self._latest = (max(time / self._rate, self._latest) for time in times)
                found.append(
                    ((number, stretch), Word(text, start, self._latest, float(aligned.probabilities[rows].mean())))
                )
            offset += len(tokens)
        words += [word for _, word in found]
        runs = ([word for _, word in run] for _, run in groupby(found, lambda each: each[0]))
        return [Segment("".join(word.word for word in run), run[0].start, run[-1].end) for run in runs]

    def _quiet_end(self, audio: Waveform, width: int) -> int:
        """The middle of the quietest fifth of a second in the last two fifths of `width` samples."""
        first, span = width * 3 // 5 // self._tick, self._rate // 5 // self._tick
        powers = np.square(audio[: width // self._tick * self._tick]).reshape(-1, self._tick).sum(1)
        return (first + int(np.convolve(powers[first:], np.ones(span), "valid").argmin()) + span // 2) * self._tick

    def _decode(self, tokens: Sequence[int]) -> str:
        text = [token for token in tokens if token not in self._timestamps]
        return self._pipeline.tokenizer.decode(text, skip_special_tokens=True, clean_up_tokenization_spaces=False)
