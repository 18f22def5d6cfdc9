"""Transcribing with Whisper."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...backends.memory import explained_if_out_of_memory
from ...data.audio.waveforms import Clip, Waveform
from ...data.batching.buckets import Shape
from ...errors import UsageError
from ...execution.decoding import GreedyDecoder
from ...execution.runner import Runner
from ...log import logger
from ...models.frontend import Frontend
from ...models.whisper.prompts import codes_of_rows, prompt_for, take_ids_from
from ..engine import STATIC_ROWS, DecodingOptions, Engine
from ..transcript import Segment, Transcript, join_segments

# A window this short is not halved again, whatever the model writes for it.
_SHORTEST_SECONDS = 1


class WhisperEngine(Engine):
    def __init__(
        self, runner: Runner, frontend: Frontend, tokenizer: Any, batch_size: int | None, options: DecodingOptions
    ) -> None:
        if options.window_seconds is not None:
            raise UsageError("Whisper's window is fixed. Name no window_seconds.")
        self._model, self._tokenizer, self._options = runner.model, tokenizer, options
        take_ids_from(tokenizer, self._model)
        self.language = options.language or getattr(self._model.generation_config, "language", None)
        self._codes: dict[str | None, str] = {}
        self._prompt(options.timestamps)  # Refuses an unknown language now.
        # Each decoder step reads all its weights once for the whole batch, so even a CPU gains from rows.
        super().__init__(runner, frontend, batch_size or STATIC_ROWS)
        self._greedy, self.longest_row = GreedyDecoder(runner), frontend.window
        self._tick = self.longest_row // self._model.config.max_source_positions
        self._rows, self._warm_rows = 1, set[int]()

    def unpadded_inputs(self, excerpts: Sequence[tuple[Clip, Waveform]]) -> list[dict[str, Tensor]]:
        """With the tokens that the model writes. The silence that fills a window is real: the decoder attends to it."""
        self._prepare([clip for clip, _ in excerpts], [len(waveform) for _, waveform in excerpts])
        name, timestamps, inputs = self.frontend.input_name, self._options.timestamps, []
        for first in range(0, len(excerpts), self._rows):
            clips, waveforms = zip(*excerpts[first : first + self._rows], strict=True)
            batch = self._filler_batch(shape := self._shape_for(0, len(clips)), waveforms)
            spare = shape.rows - len(clips)
            prompts = [self._prompt(timestamps, clip) for clip in (*clips, *[None] * spare)]
            decoded = self._decode(batch, [*map(len, waveforms), *[0] * spare], prompts, timestamps)
            for features, prompt, text in zip(batch[name][: len(clips)], *decoded, strict=False):
                tokens = (prompt + text)[: self._unpadded_length(len(prompt + text), 4)]
                inputs.append({name: features[None], "decoder_input_ids": torch.tensor([tokens])})
        return inputs

    def _prepare(self, clips: Sequence[Clip], lengths: Sequence[int]) -> None:
        languages = (getattr(clip, "language", None) for clip in clips)
        self._codes = codes_of_rows(languages, self._model.generation_config, self._options.language)
        self._rows = self._rows_for(0, max(sum(length <= self.longest_row for length in lengths), 1))
        if self.is_static:
            self._rows = min((rows for rows in self._warm_rows if rows >= self._rows), default=self._rows)
            for _ in range(0 if self._rows in self._warm_rows else 2):
                filler = self._filler_batch(Shape(self._rows, self.longest_row))
                self._decode(filler, [0] * self._rows, [self._prompt(False)] * self._rows, False)
            self._warm_rows.add(self._rows)

    def _shape_for(self, longest: int, clips: int) -> Shape:
        return Shape(self._rows if self.is_static else min(self._rows, clips), self.longest_row)

    def _transcribe_batch(
        self, batch: Mapping[str, Tensor], lengths: list[int], clips: Sequence[Clip]
    ) -> list[Transcript | None]:
        timestamps, rows = self._options.timestamps, [*clips, *[None] * (len(lengths) - len(clips))]
        prompts, texts = self._decode(batch, lengths, [self._prompt(timestamps, clip) for clip in rows], timestamps)
        transcripts: list[Transcript | None] = []
        for clip, prompt, tokens, length in zip(rows, prompts, texts, lengths, strict=True):
            is_full = self._is_full(prompt, tokens)
            segments, covered = self._segments(tokens, 0, length, is_full)
            if covered < length or (is_full and length >= 2 * _SHORTEST_SECONDS * self.sampling_rate):
                transcripts.append(None)
                continue
            if is_full:
                self._warn_of_loss(clip, 0)
            transcripts.append(self._transcript(segments, length, prompt))
        return transcripts

    def _transcribe_long(self, clip: Clip) -> Transcript:
        """Window after window, each from where the last whole segment ended. The first settles the language.

        Where the decoder's positions run out before one segment is whole, the window is halved.
        """
        blocks, held, start, width = clip.blocks(self.sampling_rate), np.zeros(0, np.float32), 0, self.longest_row
        shape, prompt, segments = self._shape_for(0, 1), self._prompt(True, clip), list[Segment]()
        while True:
            while len(held) < self.longest_row and (block := next(blocks, None)) is not None:
                held = np.concatenate([held, block])
            if len(held) < self._tick:
                return self._transcript(segments, start + len(held), prompt)
            length = self._quiet_end(held, width) if width < min(self.longest_row, len(held)) else min(len(held), width)
            lengths = [length, *[0] * (shape.rows - 1)]
            self.usage.count(shape, lengths)
            batch = self._filler_batch(shape, [held[:length]])
            (prompt, *_), (tokens, *_) = self._decode(batch, lengths, [prompt] * shape.rows, True)
            is_full = self._is_full(prompt, tokens)
            found, covered = self._segments(tokens, start, length, is_full)
            if is_full and covered == length:
                if length >= 2 * _SHORTEST_SECONDS * self.sampling_rate:
                    width = length * 5 // 8
                    continue
                self._warn_of_loss(clip, start)
            elif 2 * len(tokens) < self._model.config.max_target_positions - len(prompt):
                width = min(width * 3 // 2, self.longest_row)
            segments, held, start = segments + found, held[covered:], start + covered

    def _quiet_end(self, audio: Waveform, width: int) -> int:
        """The middle of the quietest fifth of a second in the last two fifths of `width` samples."""
        first, span = width * 3 // 5 // self._tick, self.sampling_rate // 5 // self._tick
        powers = np.square(audio[: width // self._tick * self._tick]).reshape(-1, self._tick).sum(1)
        return (first + int(np.convolve(powers[first:], np.ones(span), "valid").argmin()) + span // 2) * self._tick

    def _is_full(self, prompt: list[int], tokens: list[int]) -> bool:
        return len(prompt) + len(tokens) >= self._model.config.max_target_positions

    def _warn_of_loss(self, clip: Any, start: int) -> None:
        seconds = start / self.sampling_rate
        logger.warning("At %.1f s of %s, Whisper wrote until it had no room left. Check that text.", seconds, clip.id)

    def _prompt(self, timestamps: bool, clip: Clip | None = None) -> list[int]:
        config, options = self._model.generation_config, self._options
        # With a task named, a prompt is as long with a language as without.
        task = options.task or (getattr(config, "task", None) or "transcribe" if self._codes else None)
        return prompt_for(config, self._codes.get(getattr(clip, "language", None), options.language), task, timestamps)

    def _decode(
        self, batch: Mapping[str, Tensor], lengths: list[int], prompts: list[list[int]], timestamps: bool
    ) -> Any:
        limit = self._model.config.max_target_positions
        with explained_if_out_of_memory("Lower --batch_size."):
            filler = [length == 0 for length in lengths]
            return self._greedy(batch[self.frontend.input_name], prompts, limit, timestamps, filler)

    def _segments(self, tokens: list[int], start: int, length: int, is_full: bool = False) -> tuple[list[Segment], int]:
        """The segments of a window of `length` samples, with the model's spaces, and how many samples they cover.

        A timestamp that opens a segment which none closes says that the speech runs on into the next window.
        """
        untimed = (
            getattr(self._model.generation_config, "no_timestamps_token_id", None) or self._model.config.vocab_size
        )
        spans: list[tuple[int, int, list[int]]] = []
        opened: int | None = None
        text: list[int] = []
        for token in tokens:
            time = min((token - untimed - 1) * self._tick, length)
            if token <= untimed:
                text.append(token)
            elif text:
                spans.append((opened or 0, time, text))
                opened, text = None, []
            else:
                opened = time
        covered = length
        if spans and (opened is not None or is_full) and 0 < spans[-1][1] < length - self.sampling_rate // 5:
            covered = spans[-1][1]
        elif text:
            spans.append((spans[-1][1] if spans else opened or 0, length, text))
        segments = (
            Segment(
                self._tokenizer.decode(ids, skip_special_tokens=True),
                (start + first) / self.sampling_rate,
                (start + last) / self.sampling_rate,
            )
            for first, last, ids in spans
        )
        return [segment for segment in segments if segment.text.strip()], covered

    def _transcript(self, segments: list[Segment], samples: int, prompt: list[int]) -> Transcript:
        languages = getattr(self._model.generation_config, "lang_to_id", None) or {}
        language = next((name.strip("<|>") for name, token in languages.items() if token in prompt), None)
        text = join_segments(segment.text for segment in segments)
        bare = tuple(segment._replace(text=segment.text.strip()) for segment in segments)
        return Transcript(text, samples / self.sampling_rate, segments=bare, language=language)
