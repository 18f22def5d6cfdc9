"""Transcribing with Whisper."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...backends.memory import explained_if_out_of_memory
from ...data.audio.waveforms import Clip
from ...data.batching.buckets import Shape
from ...errors import UsageError
from ...execution.decoding import GreedyDecoder
from ...execution.runner import Runner
from ...models.frontend import Frontend
from ...models.whisper.prompts import prompt_for
from ..engine import STATIC_ROWS, DecodingOptions, Engine
from ..transcript import Segment, Transcript, join_words


class WhisperEngine(Engine):
    def __init__(
        self, runner: Runner, frontend: Frontend, tokenizer: Any, batch_size: int | None, options: DecodingOptions
    ) -> None:
        if options.window_seconds is not None:
            raise UsageError("Whisper's window is fixed. Name no window_seconds.")
        self._model, self._tokenizer, self._options = runner.model, tokenizer, options
        self._prompt(options.timestamps)  # Refuses an unknown language now.
        # Each decoder step reads all its weights once for the whole batch, so even a CPU gains from rows.
        super().__init__(runner, frontend, batch_size or STATIC_ROWS)
        self._greedy, self.longest_row = GreedyDecoder(runner), frontend.window
        self._tick = self.longest_row // self._model.config.max_source_positions
        self._rows, self._warm_rows = 1, set[int]()

    def _prepare(self, lengths: Sequence[int]) -> None:
        self._rows = self._rows_for(0, max(sum(length <= self.longest_row for length in lengths), 1))
        if self.is_static:
            self._rows = min((rows for rows in self._warm_rows if rows >= self._rows), default=self._rows)
            for _ in range(0 if self._rows in self._warm_rows else 2):
                filler = self._filler_batch(Shape(self._rows, self.longest_row))
                self._decode(filler, [0] * self._rows, self._prompt(False), False)
            self._warm_rows.add(self._rows)

    def _shape_for(self, longest: int, clips: int) -> Shape:
        return Shape(self._rows if self.is_static else min(self._rows, clips), self.longest_row)

    def _transcribe_batch(self, batch: Mapping[str, Tensor], lengths: list[int]) -> list[Transcript | None]:
        timestamps = self._options.timestamps
        prompts, texts = self._decode(batch, lengths, self._prompt(timestamps), timestamps)
        transcripts: list[Transcript | None] = []
        for prompt, tokens, length in zip(prompts, texts, lengths, strict=True):
            segments, covered = self._segments(tokens, 0, length)
            transcripts.append(self._transcript(segments, length, prompt) if covered == length else None)
        return transcripts

    def _transcribe_long(self, clip: Clip) -> Transcript:
        """Window after window, each from where the last whole segment ended. The first settles the language."""
        blocks, held, start = clip.blocks(self.sampling_rate), np.zeros(0, np.float32), 0
        shape, prompt, segments = self._shape_for(0, 1), self._prompt(True), list[Segment]()
        while True:
            while len(held) < self.longest_row and (block := next(blocks, None)) is not None:
                held = np.concatenate([held, block])
            if len(held) < self._tick:
                return self._transcript(segments, start + len(held), prompt)
            lengths = [min(len(held), self.longest_row), *[0] * (shape.rows - 1)]
            self.usage.count(shape, lengths)
            batch = self._filler_batch(shape, [held[: self.longest_row]])
            (prompt, *_), (tokens, *_) = self._decode(batch, lengths, prompt, True)
            found, covered = self._segments(tokens, start, lengths[0])
            segments, held, start = segments + found, held[covered:], start + covered

    def _prompt(self, timestamps: bool) -> list[int]:
        return prompt_for(self._model.generation_config, self._options.language, self._options.task, timestamps)

    def _decode(self, batch: Mapping[str, Tensor], lengths: list[int], prompt: list[int], timestamps: bool) -> Any:
        limit = self._model.config.max_target_positions
        with explained_if_out_of_memory("Lower --batch_size."):
            filler = [length == 0 for length in lengths]
            return self._greedy(batch[self.frontend.input_name], [prompt] * len(lengths), limit, timestamps, filler)

    def _segments(self, tokens: list[int], start: int, length: int) -> tuple[list[Segment], int]:
        """The segments of a window of `length` samples, and how many of those they account for.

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
        if spans and opened is not None and 0 < spans[-1][1] < length - self.sampling_rate // 5:
            covered = spans[-1][1]
        elif text:
            spans.append((spans[-1][1] if spans else opened or 0, length, text))
        segments = (
            Segment(
                self._tokenizer.decode(ids, skip_special_tokens=True).strip(),
                (start + first) / self.sampling_rate,
                (start + last) / self.sampling_rate,
            )
            for first, last, ids in spans
        )
        return [segment for segment in segments if segment.text], covered

    def _transcript(self, segments: list[Segment], samples: int, prompt: list[int]) -> Transcript:
        languages = getattr(self._model.generation_config, "lang_to_id", None) or {}
        language = next((name.strip("<|>") for name, token in languages.items() if token in prompt), None)
        text = join_words(segment.text for segment in segments) if len(segments) != 1 else segments[0].text
        return Transcript(text, samples / self.sampling_rate, segments=tuple(segments), language=language)
