"""Transcribing with Whisper: the speech chunks of all clips share the decoder's slots."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....backends.memory import explained_if_out_of_memory
from ....data.audio.waveforms import Clip, Waveform, name_of
from ....errors import UsageError, some_of
from ....execution.decoding import Slot, Writing
from ....execution.runner import Runner
from ....models.frontend import Frontend
from ....models.silero import RATE, silero
from ....models.whisper import prompts
from ....models.whisper.decoding.alignment import alignment_heads
from ....models.whisper.decoding.rules import timestamp_tokens
from ....models.whisper.decoding.search import Request
from ...engine.request import Chunk
from ...engine.rows import STATIC_ROWS
from ...engine.slots import OUT_OF_MEMORY, SlotBatcher
from ...options import WHISPER, DecodingOptions
from ...segmenters.speech import AudioBuffer, SpeechSegmenter
from ...segmenters.windows import Windows
from ...transcript import Transcript, join_segments
from ..base import Recognizer
from ..sources import ClipStream
from .decode_task import Decoded, DecodeTask, Decoding
from .languages import Prompts

_MOST_BEAMS = 32


class WhisperPipeline(Recognizer):
    kind = WHISPER
    batcher: SlotBatcher

    def __init__(
        self, runner: Runner, frontend: Frontend, tokenizer: Any, batch_size: int | None, options: DecodingOptions
    ) -> None:
        prompts.take_ids_from(tokenizer, runner.model)
        self.tokenizer, self._encoding = tokenizer, threading.Lock()  # A tokenizer changes its own settings to encode.
        self.longest_chunk, self.can_align = frontend.window, bool(alignment_heads(runner.model))
        # Each decoder step reads all its weights once for the whole batch, so even a CPU gains from rows.
        self._slots, self._batchers = batch_size or STATIC_ROWS, dict[int, SlotBatcher]()
        super().__init__(runner, frontend, options)

    @property
    def config(self) -> Any:
        return self.runner.model.generation_config

    def configure(self, warnings: list[str] | None) -> None:
        super().configure(warnings)
        options, beams = self.options, self.options.beam_size or 1
        if beams > _MOST_BEAMS:
            raise UsageError(f"--beam_size is {beams}. For Whisper, give a whole number from 1 to {_MOST_BEAMS}.")
        if beams > 1 and 0 not in options.temperatures and warnings is None:
            raise UsageError("Beams apply only at temperature 0. Add 0 to --temperature, or drop --beam_size.")
        if options.vad and self.sampling_rate != RATE:
            raise UsageError(f"Voice detection needs a model for {RATE} Hz. Add --no_vad.")
        if options.vad:
            silero()
        if options.word_timestamps and not self.can_align:
            raise UsageError(
                "Word times need alignment_heads that fit the model, and its generation_config.json has none. "
                "Copy them from a checkpoint of the same size, or drop --word_timestamps."
            )
        self.is_sequential = not options.vad
        self.wants_words = self.can_align and (options.word_timestamps or options.subtitles or bool(options.speakers))
        self._codes = {
            token: name.strip("<|>") for name, token in (getattr(self.config, "lang_to_id", None) or {}).items()
        }
        self._languages = self._usable([options.language] if options.language else options.languages, warnings)
        self.language = options.language or getattr(self.config, "language", None)
        self.prompts_for(None)  # Refuses an unknown language now.
        with self._encoding:
            hints = options.hotwords, options.prompt or ""
            self.context = prompts.context_for(self.runner.model, self.tokenizer, *hints, warnings)
        if beams not in self._batchers:
            self._batchers[beams] = SlotBatcher(
                self.runner, self._slots, beams, prompts.no_speech_token(self.tokenizer)
            )
        self.batcher = self._batchers[beams]

    def warm_up(self, clips: Sequence[Clip] | None, is_online: bool = False) -> None:
        prompts.codes_of_rows(map(self._row_language, clips or ()), self.config, self.options.language)  # It warns.
        self.batcher.warm_up(self._rehearse if is_online or self.runner.plan.is_static else None)

    def stream(self, clip: Clip, samples: int) -> ClipStream:
        return _WhisperStream(clip, samples <= self.longest_chunk, self)

    def new_task(self, clip: Clip) -> Any:
        prompts = self.prompts_for(clip)
        return _InTurn(self, prompts) if self.is_sequential else partial(_decode_speech, self, prompts)

    def prompts_for(self, clip: Clip | None) -> Prompts:
        """A language that was asked for comes first, then the row's, then detection."""
        config, row = self.config, None if self.options.language else self._row_language(clip)
        code = prompts.code_of(row, config) if row and prompts.takes_a_language(config) else None
        named: Sequence[str | None] = [code] if code else self._languages
        first, *others = (prompts.prompt_for(config, each, self.options.task, True) for each in named or [None])
        if not others:
            return Prompts(first, list(self._codes))
        return Prompts([first[0], prompts.DETECT, *first[2:]], [each[1] for each in (first, *others)])

    def untimed(self, prompt: Sequence[int]) -> list[int]:
        return [*prompt, timestamp_tokens(self.runner.model).start - 1]

    def language_in(self, prompt: Sequence[int]) -> str | None:
        return next((self._codes[token] for token in prompt if token in self._codes), None)

    def features(self, audio: Waveform) -> Tensor:
        return self.frontend.collate([audio], self.longest_chunk)[self.frontend.input_name]

    def tokens_of(self, text: str) -> list[int]:
        with self._encoding:
            return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def options_for_drafts(self, language: str | None) -> DecodingOptions:
        """A second of speech is too little to tell its language by."""
        own: dict[str, Any] = {"temperature": 0, "word_timestamps": self.can_align}
        return self.given.updated(own | ({"language": language} if language and not self.language else {}))

    def has_word_times_for(self, clip: Clip) -> bool:
        return self.can_align and not self.options.timestamps and self.length_of(clip) <= self.longest_chunk

    def unpadded_inputs(self, excerpts: Sequence[tuple[Clip, Waveform]]) -> list[dict[str, Tensor]]:
        """With the tokens that the model writes. The silence that fills a window is real: the decoder attends to it."""
        self.warm_up(None)
        inputs: list[dict[str, Tensor]] = [{} for _ in excerpts]

        def write(clip: Clip, waveform: Waveform, found: dict[str, Tensor], slot: Slot) -> Writing:
            slot.encode(features := self.features(waveform))
            own, timed = self.prompts_for(clip), self.options.timestamps
            prompt = slot.with_language(own.tokens, own.among)
            prompt = prompt if timed else self.untimed(prompt)
            written = yield Request(prompt, self.runner.model.config.max_target_positions, timed, self.context)
            tokens = [*self.context, *prompt, *written.tokens]
            found[self.frontend.input_name] = features
            found["decoder_input_ids"] = torch.tensor([tokens[: self._unpadded_length(len(tokens), 4)]])

        with explained_if_out_of_memory(OUT_OF_MEMORY):
            self.batcher.batch.complete([partial(write, *x, found) for x, found in zip(excerpts, inputs, strict=True)])
        return inputs

    def _rehearse(self, slot: Slot) -> Writing:
        """Meets every graph, since any later call may bring a prompt or ask for word times."""
        prompt = self.prompts_for(None).tokens
        slot.encode(self.features(np.zeros(0, np.float32)))
        slot.with_language([prompt[0], prompts.DETECT])
        yield Request(prompt := slot.with_language(prompt), len(prompt) + 2, False, (prompt[0],))
        if self.can_align:
            slot.align(prompt, [], 1, True)

    def _row_language(self, clip: Clip | None) -> str | None:
        return getattr(clip, "language", None) if self.options.row_languages else None

    def _usable(self, languages: Sequence[str], warnings: list[str] | None) -> Sequence[str]:
        """Of a client's candidates, those that the model lacks are passed over while any is left."""
        known = [each for each in languages if prompts.code_of(each, self.config)]
        if warnings is None or not known:
            return languages
        if unknown := [ascii(each[:50]) for each in languages if each not in known]:
            warnings.append(f"This model does not know {some_of(unknown)}, so it chose among the other languages.")
        return known if prompts.takes_a_language(self.config) else ()  # Else English is all that it knows.

    def _host_threads(self) -> int:
        """On a CPU, features in another thread would start a second team of torch's threads, and slow both."""
        return 0 if self.runner.backend.device.type == "cpu" else super()._host_threads()


def _decode_speech(pipeline: WhisperPipeline, prompts: Prompts, inputs: Any, slot: Slot) -> Decoding:
    speech, features = inputs
    return DecodeTask(pipeline, prompts, speech)(torch.from_numpy(features), slot)


class _InTurn:
    """All windows of a clip are one task."""

    def __init__(self, pipeline: WhisperPipeline, prompts: Prompts) -> None:
        self._new = partial(DecodeTask, pipeline, prompts)
        self._task: DecodeTask | None = None

    def __call__(self, inputs: Any, slot: Slot) -> Decoding:
        window, is_last, is_short = inputs
        self._task = self._task or self._new(AudioBuffer(is_whole=is_short))
        return self._task.continued(window, is_last, slot)


class _WhisperStream(ClipStream):
    """With voice detection each chunk is a task of its own. Without, each window starts where the last one ended."""

    def __init__(self, clip: Clip, is_short: bool, pipeline: WhisperPipeline) -> None:
        super().__init__(clip, pipeline)
        self._pipeline, self._prompts, window = pipeline, pipeline.prompts_for(clip), pipeline.longest_chunk
        self._decoded, self._told, self._is_short = Decoded(), 0, is_short
        # Only word times can divide a segment at a pause again.
        joins = pipeline.can_align or (is_short and not pipeline.options.timestamps)
        self._speech, self._windows = SpeechSegmenter(window, is_short, joins), Windows(window, window)

    def feed(self, samples: Waveform | None) -> Iterator[Chunk]:
        for start, window, is_last in self._windows.feed(samples) if self._pipeline.is_sequential else ():
            yield Chunk(start, len(window), (window, is_last, self._is_short))
        for speech in () if self._pipeline.is_sequential else self._speech.feed(samples):
            features = self._pipeline.features(speech.samples).numpy()
            yield Chunk(speech.in_clip(0), len(speech.samples), (speech, features))

    def add(self, chunk: Chunk) -> None:
        self._decoded.add(chunk.output)

    def delta(self) -> str:
        texts = [segment.text for segment in self._decoded.segments[max(self._told - 1, 0) :]]
        before, self._told = texts[0] if self._told else "", len(self._decoded.segments)
        return join_segments(texts)[len(before.strip()) :]

    def finish(self, samples: int) -> Transcript:
        """Its language is the one that most of its text is in."""
        decoded, letters = self._decoded, Counter[str | None]()
        for segment in decoded.segments:
            letters[segment.language] += len(segment.text.encode())
        self.warnings += (problem.format(name_of(self.clip)) for problem in decoded.problems)
        return Transcript(
            join_segments(segment.text for segment in decoded.segments),
            samples / self.rate,
            tuple(word._replace(word=word.word.strip()) for word in decoded.words if self._pipeline.wants_words),
            tuple(segment._replace(text=segment.text.strip()) for segment in decoded.segments),
            max(letters, key=letters.__getitem__, default=self._pipeline.language_in(self._prompts.tokens)),
            max(samples - decoded.samples, 0) / self.rate,
        )
