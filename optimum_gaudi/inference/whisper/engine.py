"""Transcribing with Whisper."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...backends import select_backend
from ...backends.memory import explained_if_out_of_memory
from ...data.audio.waveforms import Clip
from ...data.batching.buckets import Shape
from ...data.batching.features import MelDataset
from ...data.batching.loading import FILLER, Row, Slot
from ...execution.runner import Execution, StaticRunner
from ...log import logger
from ...models.whisper.greedy import GreedyDecoder
from ...models.whisper.prompts import prompt_for
from ..engine import STATIC_ROWS, Engine
from ..transcript import Segment, Transcript, join_words


class WhisperEngine(Engine):
    def __init__(
        self,
        model: Any,
        feature_extractor: Any,
        tokenizer: Any,
        batch_size: int | None,
        execution: Execution,
        language: str | None,
        task: str | None,
        timestamps: bool,
    ) -> None:
        # Each decoder step reads all its weights once for the whole batch, so even a CPU gains from rows.
        super().__init__(
            select_backend(model.device.type), execution, feature_extractor.sampling_rate, batch_size or STATIC_ROWS
        )
        self._model, self._extractor, self._tokenizer = model, feature_extractor, tokenizer
        self._language, self._task, self._timestamps = language, task, timestamps
        self._greedy = GreedyDecoder(model)  # Not the model's own, whose graphs would outlive this engine.
        self._greedy.graphs = execution.replays_inference
        self.longest_row = feature_extractor.n_samples
        self._tick = self.longest_row // model.config.max_source_positions
        self._prompt(timestamps)  # Refuses an unknown language now.
        self._rows, self._warm_rows = 1, set[int]()
        logger.info(StaticRunner(model, execution).describe(with_loss=False))

    def _prepare(self, lengths: Sequence[int]) -> None:
        self._model.eval()
        self._rows = self._rows_for(0, max(sum(length <= self.longest_row for length in lengths), 1))
        if self.is_static:
            self._rows = min((rows for rows in self._warm_rows if rows >= self._rows), default=self._rows)
            for _ in range(2 * (self._rows not in self._warm_rows)):
                filler = self._dataset([]).filler_batch(Shape(self._rows, self.longest_row))
                self._decode(filler, [0] * self._rows, self._prompt(False), False)
            self._warm_rows.add(self._rows)

    def _shape_for(self, longest: int, clips: int) -> Shape:
        return Shape(self._rows if self.is_static else min(self._rows, clips), self.longest_row)

    def _dataset(self, clips: Sequence[Clip]) -> MelDataset:
        return MelDataset(clips, self.sampling_rate, False, extractor=self._extractor)

    def _transcribe_batch(self, batch: Mapping[str, Tensor], lengths: list[int]) -> list[Transcript | None]:
        prompts, texts = self._decode(batch, lengths, self._prompt(self._timestamps), self._timestamps)
        transcripts: list[Transcript | None] = []
        for prompt, tokens, length in zip(prompts, texts, lengths, strict=True):
            segments, heard = self._segments(tokens, 0, length)
            transcripts.append(self._transcript(segments, length, prompt) if heard == length else None)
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
            waves = [held[: self.longest_row], *[held[:0]] * (shape.rows - 1)]
            lengths = [len(wave) for wave in waves]
            self.usage.count(shape, lengths)
            batch = self._dataset([]).collate([Row(Slot(FILLER, shape), wave, None) for wave in waves])
            (prompt, *_), (tokens, *_) = self._decode(batch, lengths, prompt, True)
            found, heard = self._segments(tokens, start, lengths[0])
            segments, held, start = segments + found, held[heard:], start + heard

    def _prompt(self, timestamps: bool) -> list[int]:
        return prompt_for(self._model.generation_config, self._language, self._task, timestamps)

    def _decode(self, batch: Mapping[str, Tensor], lengths: list[int], prompt: list[int], timestamps: bool) -> Any:
        limit = self._model.config.max_target_positions
        with explained_if_out_of_memory("Lower --batch_size."):
            filler = [length == 0 for length in lengths]
            return self._greedy(batch["input_features"], [prompt] * len(lengths), limit, timestamps, filler)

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
        heard = length
        if spans and opened is not None and 0 < spans[-1][1] < length - self.sampling_rate // 5:
            heard = spans[-1][1]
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
        return [segment for segment in segments if segment.text], heard

    def _transcript(self, segments: list[Segment], samples: int, prompt: list[int]) -> Transcript:
        languages = getattr(self._model.generation_config, "lang_to_id", None) or {}
        language = next((name.strip("<|>") for name, token in languages.items() if token in prompt), None)
        text = join_words(segment.text for segment in segments) if len(segments) != 1 else segments[0].text
        return Transcript(text, samples / self.sampling_rate, segments=tuple(segments), language=language)
