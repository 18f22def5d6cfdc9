"""Transcribing with Whisper: the passages of all clips share the decoder's slots."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends.memory import explained_if_out_of_memory
from ...data.audio.decoders import AudioError
from ...data.audio.waveforms import Clip, Waveform, sample_count
from ...data.batching.buckets import Shape
from ...data.batching.threads import prefetched
from ...errors import UsageError
from ...execution.decoding import Batch, Counts, Slot, Writing
from ...execution.runner import Runner
from ...models.frontend import Frontend
from ...models.whisper.decoding.search import Request
from ...models.whisper.prompts import DETECT, codes_of_rows, no_speech_token, prompt_for, take_ids_from
from ..engine import STATIC_ROWS, Engine
from ..options import DecodingOptions
from ..transcript import Segment, Transcript, join_segments
from .listener import Listener, Recording
from .passages import Passage, spoken_passages
from .silero import RATE, silero

OUT_OF_MEMORY = "Lower --batch_size or --beam_size."

Work = tuple[Recording, Passage | None, Tensor | None]
"""A passage with its features, or None after the recording's last."""


class WhisperEngine(Engine[Transcript]):
    def __init__(
        self, runner: Runner, frontend: Frontend, tokenizer: Any, batch_size: int | None, options: DecodingOptions
    ) -> None:
        if options.window_seconds is not None:
            raise UsageError("Whisper's window is fixed. Name no window_seconds.")
        options.refuse("Whisper", "lm")
        options.check_beams(are_on_device=True)
        if options.vad and frontend.sampling_rate != RATE:
            raise UsageError(f"Voice detection needs a model that hears {RATE} Hz. Add --no_vad.")
        if options.vad:
            silero()
        self._model, self._options, self.tokenizer = runner.model, options, tokenizer
        take_ids_from(tokenizer, self._model)
        self.language = options.language or getattr(self._model.generation_config, "language", None)
        self._codes: dict[str | None, str] = {}
        self._prompt(None)  # Refuses an unknown language now.
        self.listener = Listener(self._model, frontend, tokenizer, options)
        self._no_speech = no_speech_token(tokenizer)
        # Each decoder step reads all its weights once for the whole batch, so even a CPU gains from rows.
        self.slots, self.longest_row = STATIC_ROWS if batch_size is None else batch_size, frontend.window
        super().__init__(runner, frontend, self.slots)
        self._warm_state: Any = None

    def unpadded_inputs(self, excerpts: Sequence[tuple[Clip, Waveform]]) -> list[dict[str, Tensor]]:
        """With the tokens that the model writes. The silence that fills a window is real: the decoder attends to it."""
        self._prepare([clip for clip, _ in excerpts], [])
        inputs: list[dict[str, Tensor]] = [{} for _ in excerpts]

        def write(clip: Clip, waveform: Waveform, found: dict[str, Tensor], slot: Slot) -> Writing:
            slot.hear(features := self.listener.features(waveform))
            prompt, timed = slot.with_language(self._prompt(clip)), self._options.timestamps
            prompt, context = prompt if timed else self.listener.untimed(prompt), self.listener.context
            written = yield Request(prompt, self._model.config.max_target_positions, timed, context)
            tokens = [*context, *prompt, *written.tokens]
            found[self.frontend.input_name] = features
            found["decoder_input_ids"] = torch.tensor([tokens[: self._unpadded_length(len(tokens), 4)]])

        with explained_if_out_of_memory(OUT_OF_MEMORY):
            tasks = [partial(write, *excerpt, found) for excerpt, found in zip(excerpts, inputs, strict=True)]
            self.batch(Counts()).complete(tasks)
        return inputs

    def _prepare(self, clips: Sequence[Clip], lengths: Sequence[int]) -> None:
        languages = (getattr(clip, "language", None) for clip in clips)
        self._codes = codes_of_rows(languages, self._model.generation_config, self._options.language)
        if self.is_static:
            with explained_if_out_of_memory(OUT_OF_MEMORY):
                if (batch := self.batch(Counts())).state is not self._warm_state:
                    batch.complete([self.rehearse] * 2)
                    self._warm_state = batch.state

    def rehearse(self, slot: Slot, for_any_options: bool = False) -> Writing:
        """Meets every graph that the engine's own options can need, or all that there are."""
        listener, options, prompt = self.listener, self._options, self._prompt(None)
        slot.hear(listener.features(np.zeros(0, np.float32)))
        if for_any_options:
            slot.with_language([prompt[0], DETECT])
        prompt, context = slot.with_language(prompt), (prompt[0],) if for_any_options else listener.context
        yield Request(prompt, len(context) + len(prompt) + 1, False, context)
        if listener.can_align and (options.vad or options.word_timestamps or for_any_options):
            slot.align(prompt, [], 1)

    def _results(self, clips: Sequence[Clip], lengths: Sequence[int]) -> Iterator[Transcript | AudioError]:
        begun, coming = deque[Recording](), self._work(clips)
        # A CPU has no cores to spare for making the next window ready meanwhile.
        work: Any = coming if self.runner.backend.device.type == "cpu" else prefetched(coming)
        with explained_if_out_of_memory(OUT_OF_MEMORY), closing(work):
            batch = self.batch(self.usage.decoder)
            for recording, passage, features in work:
                if not begun or begun[-1] is not recording:
                    begun.append(recording)
                if passage is None:
                    recording.pending -= 1
                else:
                    recording.pending += 1
                    batch.start(partial(self.listener, recording, passage, features))
                yield from self._finished(begun)
                while not batch.has_room:
                    batch.advance()
            while batch.is_busy:
                batch.advance()
                yield from self._finished(begun)

    def passages(self, recording: Recording, listener: Listener) -> Iterator[tuple[Passage, Tensor]]:
        """Each with the features of its first window."""
        options, window, blocks = listener.options, self.longest_row, recording.blocks(self.sampling_rate)
        is_short = sample_count(recording.clip, self.sampling_rate) <= window
        # Only word times can divide a segment at a pause again.
        joins = listener.can_align or (is_short and not options.timestamps)
        for passage in spoken_passages(blocks, window, is_short, joins) if options.vad else [Passage(blocks, is_short)]:
            yield passage, listener.features(passage.peek(window))

    def _work(self, clips: Sequence[Clip]) -> Iterator[Work]:
        for clip in clips:
            recording = Recording(clip, self._prompt(clip))
            try:
                yield from ((recording, *each) for each in self.passages(recording, self.listener))
            except AudioError as error:
                recording.error = error
            yield recording, None, None

    def _finished(self, begun: deque[Recording]) -> Iterator[Transcript | AudioError]:
        while begun and not begun[0].pending:
            recording = begun.popleft()
            for length in (length for part in recording.parts for length in part.windows):
                self.usage.count(Shape(1, self.longest_row), [length])
            yield recording.error or self.transcript(recording, self.listener)

    def transcript(self, recording: Recording, listener: Listener) -> Transcript:
        languages = getattr(self._model.generation_config, "lang_to_id", None) or {}
        segments = [segment for part in recording.parts for segment in part.segments]
        words = (word for part in recording.parts for word in part.words if listener.options.word_timestamps)
        return Transcript(
            join_segments(segment.text for segment in segments),
            recording.samples / self.sampling_rate,
            tuple(word._replace(word=word.word.strip()) for word in words),
            tuple(Segment(each.text.strip(), each.start, each.end).with_figures(**vars(each)) for each in segments),
            next((name.strip("<|>") for name, token in languages.items() if token in recording.prompt), None),
            (recording.samples - sum(part.samples for part in recording.parts)) / self.sampling_rate,
        )

    def batch(self, counts: Counts) -> Batch:
        return Batch(self.runner, self.slots, self._options.beam_size or 1, counts, self._no_speech)

    def _prompt(self, clip: Clip | None) -> list[int]:
        """For timestamps."""
        config, options = self._model.generation_config, self._options
        # With a task named, a prompt is as long with a language as without.
        task = options.task or (getattr(config, "task", None) or "transcribe" if self._codes else None)
        return prompt_for(config, self._codes.get(getattr(clip, "language", None), options.language), task, True)
