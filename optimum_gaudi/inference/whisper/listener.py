"""One passage from its audio to its segments, as the task of one of the decoder's slots."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor

from ...data.audio.decoders import AudioError
from ...data.audio.waveforms import Clip, Waveform
from ...errors import UsageError
from ...execution.decoding import Slot, Writing
from ...log import logger
from ...models.frontend import Frontend
from ...models.whisper.decoding.alignment import alignment_heads
from ...models.whisper.decoding.rules import end_token, first_timestamp
from ...models.whisper.decoding.search import Request, Written
from ...models.whisper.prompts import DETECT, context_for
from ..options import DecodingOptions
from ..transcript import Segment, Word
from .fallback import best_attempt
from .passages import Passage
from .spans import Span, spans_of
from .words import entry_frames, words_of

# A window this short is not halved again, whatever the model writes for it.
_SHORTEST_SECONDS = 1
# So much speech after the last timestamp is heard again. Less is within the timestamps' error.
_UNHEARD_SECONDS = 1
# A segment that opens with less speech left may stay empty.
_LAST_WORD_SECONDS = 0.3


@dataclass
class Heard:
    """Of one passage. Texts keep the spaces that the model wrote."""

    segments: list[Segment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    samples: int = 0
    """Those that were not skipped."""
    windows: list[int] = field(default_factory=list)
    """The length of each."""
    is_finished: bool = False


@dataclass
class Recording:
    """A clip on its way through the decoder."""

    clip: Clip
    prompt: list[int]
    """For timestamps. The first passage settles its language."""
    parts: list[Heard] = field(default_factory=list)
    samples: int = 0
    """Read so far."""
    pending: int = 1
    """Its passages that are in the decoder, and one more until it has been read to its end."""
    error: AudioError | None = None
    languages: Sequence[int] = ()

    def detect_among(self, languages: Sequence[int]) -> None:
        """In place of the prompt's own."""
        self.prompt, self.languages = [self.prompt[0], DETECT, *self.prompt[2:]], languages

    def blocks(self, sampling_rate: int) -> Iterator[Waveform]:
        for block in self.clip.blocks(sampling_rate):
            self.samples += len(block)
            yield block


class Listener:
    def __init__(
        self,
        model: Any,
        frontend: Frontend,
        tokenizer: Any,
        options: DecodingOptions,
        warnings: list[str] | None = None,
    ) -> None:
        """Hints that do not fit are refused, unless there is a list for `warnings`."""
        self._frontend, self._tokenizer, self.options = frontend, tokenizer, options
        self._rate, self._tick = frontend.sampling_rate, frontend.window // model.config.max_source_positions
        self._limit, self._end = model.config.max_target_positions, end_token(model.generation_config)
        self._first_timestamp = first_timestamp(model.generation_config, model.config.vocab_size)
        self.context = context_for(model, tokenizer, options.phrases, options.prompt or "", warnings)
        self.can_align = bool(alignment_heads(model))
        if options.word_timestamps and not self.can_align:
            raise UsageError(
                "Word times need alignment_heads that fit the model, and its generation_config.json has none. "
                "Copy them from a checkpoint of the same size, or drop --word_timestamps."
            )

    def features(self, audio: Waveform) -> Tensor:
        return self._frontend.collate([audio], self._frontend.window)[self._frontend.input_name]

    def untimed(self, prompt: Sequence[int]) -> list[int]:
        return [*prompt, self._first_timestamp - 1]

    def __call__(self, recording: Recording, passage: Passage, features: Tensor | None, slot: Slot) -> Writing:
        """`features` are those of the passage's first window, if they have been made."""
        recording.parts.append(heard := Heard())
        try:
            yield from self._windows(recording, passage, features, slot, heard)
        except AudioError as error:
            recording.error = error
        heard.is_finished = True
        recording.pending -= 1

    def _windows(
        self, recording: Recording, passage: Passage, features: Tensor | None, slot: Slot, heard: Heard
    ) -> Writing:
        """Usually one. What the model leaves unfinished is heard again, from where its last whole segment ended.

        Where the decoder's positions run out before one segment is whole, the window is shortened.
        """
        width = window = self._frontend.window
        timed = self.options.timestamps or not passage.is_whole
        while len(held := passage.peek(window)) >= self._tick and passage.speech_after(passage.position) != 0:
            audio = held[: self._quiet_end(held, width)] if width < len(held) else held
            slot.hear(self.features(audio) if features is None else features)
            heard.windows.append(len(audio))
            recording.prompt = slot.with_language(recording.prompt, recording.languages)
            request = self._request(recording.prompt, passage, len(audio), timed)
            attempt = yield from best_attempt(request, audio, self.options.temperatures, self._decode)
            features, timed = None, True
            if attempt is None:
                passage.skip(len(audio))
                continue
            spans, covered = self._spans(request, attempt.written, passage, len(audio))
            if attempt.written.is_full and covered == len(audio):
                if len(audio) >= 2 * _SHORTEST_SECONDS * self._rate:
                    width = len(audio) * 5 // 8 if request.timestamps else width
                    continue
                self._warn_of_loss(recording, passage)
            elif 2 * len(attempt.written.tokens) < self._limit - len(self.context) - len(request.prompt):
                width = min(width * 3 // 2, window)
            needs_words = self.options.word_timestamps or (request.timestamps and passage.has_long_pause)
            if needs_words and self.can_align and spans:
                segments = self._aligned(spans, slot, recording.prompt, passage, covered, heard.words)
            else:
                segments = [self._segment(span, passage, request.timestamps) for span in spans]
            heard.segments += [segment.with_figures(**attempt.figures()) for segment in segments]
            heard.samples += covered
            passage.skip(covered)
        heard.samples += len(held)

    def _request(self, prompt: list[int], passage: Passage, length: int, timed: bool) -> Request:
        request = Request(prompt if timed else self.untimed(prompt), self._limit, timed, self.context)
        keeps_stocks_tokens = passage.is_whole and len(self.options.temperatures) == 1
        if not timed or keeps_stocks_tokens or passage.speech_after(passage.position + length) != 0:
            return request
        last_word = passage.end_of_speech - passage.position - int(_LAST_WORD_SECONDS * self._rate)
        return request._replace(until=self._first_timestamp + last_word // self._tick)

    def _spans(self, request: Request, written: Written, passage: Passage, length: int) -> tuple[list[Span], int]:
        """Those with text in a window of `length` samples, and how many samples they settle."""
        spans, unclosed = spans_of(written.tokens, self._first_timestamp, self._tick, length)
        covered = spans[-1].end if spans else 0
        if request.until:  # No speech runs on beyond the window, but the model may have stopped short of its end.
            speech = passage.speech_after(passage.position + covered) or 0
            goes_on = speech >= _UNHEARD_SECONDS * self._rate and not (unclosed and unclosed.tokens)
        else:
            goes_on = unclosed is not None
        if (goes_on or written.is_full) and 0 < covered < length - self._rate // 5:
            covered = min(max(passage.in_a_pause(passage.position + covered) - passage.position, self._tick), length)
        else:
            spans, covered = spans + ([unclosed] if unclosed else []), length
        return [
            span._replace(end=min(span.end, covered)) for span in spans if self._decode(span.tokens).strip()
        ], covered

    def _segment(self, span: Span, passage: Passage, timed: bool) -> Segment:
        start, end = passage.position + span.start, passage.position + span.end
        if timed:
            start, end, _ = passage.place(start, end, is_word=False)
        return Segment(self._decode(span.tokens), start / self._rate, end / self._rate)

    def _aligned(
        self, spans: list[Span], slot: Slot, prompt: list[int], passage: Passage, length: int, words: list[Word]
    ) -> list[Segment]:
        """Segments at the times of their words, and divided at long pauses. The words are added to `words`."""
        text, spelled = list[int](), []
        for number, span in enumerate(spans):
            tokens = [token for token in span.tokens if token < self._end]
            spelled += [(number, word) for word in words_of(tokens, self._decode, len(text))]
            text += tokens
        probabilities, affinity = slot.align(self.untimed(prompt), text, max(length // self._tick, 1))
        starts = [passage.position + frame * self._tick for frame in entry_frames(affinity.numpy())]
        found, latest = [], words[-1].end if words else 0.0
        for number, word in spelled:
            *times, stretch = passage.place(starts[word.tokens[0]], starts[word.tokens[-1] + 1], is_word=True)
            start, latest = (max(time / self._rate, latest) for time in times)
            found.append(((number, stretch), Word(word.text, start, latest, float(probabilities[word.tokens].mean()))))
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
        return self._tokenizer.decode(text, skip_special_tokens=True)

    def _warn_of_loss(self, recording: Recording, passage: Passage) -> None:
        seconds, name = passage.in_clip(passage.position) / self._rate, recording.clip.id
        logger.warning("At %.1f s of %s, Whisper wrote until it had no room left. Check that text.", seconds, name)
