"""Transcribing with a transducer: chunks of speech share the encoder's batches, and then the decoder's slots."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....data.audio.waveforms import Clip, Waveform
from ....data.text.spelling import Spelling
from ....errors import UsageError
from ....execution.runner import Runner
from ....models.frontend import Frontend
from ....models.silero import RATE, silero
from ....models.transducer.boosting import Automaton
from ....models.transducer.search import FRAME, TOKEN
from ...engine.request import Chunk
from ...engine.stages import StagedBatcher
from ...options import TRANSDUCER, DecodingOptions
from ...segmenters.speech import SpeechChunk, SpeechSegmenter
from ...transcript import Segment, Transcript, Word, join_segments
from ..base import Recognizer
from ..encoder import EncoderPipeline
from ..hotwords import usable_hotwords
from ..sources import ClipStream
from .phrases import Phrases
from .silence import without_silence
from .writing import Writer

_LISTS_KEPT = 8


class TransducerPipeline(EncoderPipeline[Transcript], Recognizer):
    kind = TRANSDUCER
    batcher: StagedBatcher

    def __init__(
        self, runner: Runner, frontend: Frontend, tokenizer: Any, batch_size: int | None, options: DecodingOptions
    ) -> None:
        config, self.tokenizer, self._spelling = runner.model.config, tokenizer, Spelling(tokenizer)
        self.write = Writer(self._spelling, config.blank_token_id)
        self._automaton_of = lru_cache(_LISTS_KEPT)(Phrases(self._spelling, config.vocab_size))
        super().__init__(runner, frontend, StagedBatcher(runner, frontend, batch_size), options)

    def configure(self, warnings: list[str] | None) -> None:
        super().configure(warnings)
        options = self.options
        if options.task == "translate":
            raise UsageError("A transducer cannot translate. Ask for a transcription, or use Whisper.")
        if (options.beam_size or 1) > 1:
            raise UsageError("--beam_size does not apply to a transducer, which decodes greedily. Drop it.")
        if options.vad and self.sampling_rate != RATE:
            raise UsageError(f"Voice detection needs a model for {RATE} Hz. Add --no_vad.")
        if options.vad:
            silero()
        self._hotwords = self._automaton_of(usable_hotwords(options.hotwords, self._spelling, warnings))

    def warm_up(self, clips: Sequence[Clip] | None, is_online: bool = False) -> None:
        self.batcher.longest = max(self.batcher.longest, self.longest_chunk)
        super().warm_up(clips, is_online)

    def stream(self, clip: Clip, samples: int) -> ClipStream:
        return _TransducerStream(clip, samples <= self.longest_chunk, self)

    def new_task(self, clip: Clip) -> Automaton | None:
        return self._hotwords

    def tokens_of(self, text: str) -> list[int]:
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    def unpadded_inputs(self, excerpts: Sequence[tuple[Clip, Waveform]]) -> list[dict[str, Tensor]]:
        """With the tokens that the model writes, and the cells that it passes on the way."""
        self.warm_up(None)
        return [self._inputs_along_its_path(waveform) for _, waveform in excerpts]

    def _inputs_along_its_path(self, waveform: Waveform) -> dict[str, Tensor]:
        waveform = waveform[: self._unpadded_length(len(waveform), self.sampling_rate // 10)]
        features, blank = self.frontend.features(waveform), self.runner.model.config.blank_token_id
        (path,) = self.batcher.compute([Chunk(0, len(waveform), features)], [None])
        tokens, writes = path[:, TOKEN].astype(np.int64), path[:, TOKEN] != blank
        cells = np.stack([path[:, FRAME].astype(np.int64), writes.cumsum() - writes], 1)
        cells = cells[: self._unpadded_length(len(cells), 4)]
        fed = [blank, *tokens[writes].tolist(), *[blank] * len(cells)][
            : len(cells) if self.runner.plan.is_static else cells[-1, 1] + 1
        ]
        inputs = {self.frontend.input_name: features[None], "decoder_input_ids": np.array([fed]), "cells": cells}
        return {name: torch.from_numpy(each) for name, each in inputs.items()}


class _TransducerStream(ClipStream):
    def __init__(self, clip: Clip, is_short: bool, pipeline: TransducerPipeline) -> None:
        super().__init__(clip, pipeline)
        self._pipeline, self._detects = pipeline, pipeline.options.vad
        window = pipeline.longest_chunk if is_short else pipeline.window
        self._speech = SpeechSegmenter(window, is_short, True, self._detects)
        self._places, self._words, self._segments = deque[Any](), list[Word](), list[Segment]()
        self._told = self._heard = 0

    def feed(self, samples: Waveform | None) -> Iterator[Chunk]:
        for speech in self._speech.feed(samples):
            self._heard += len(speech.samples)
            first, kept = without_silence(speech.samples) if self._detects else (0, speech.samples)
            self._places.append(partial(self._place, speech, first, len(kept)))
            yield Chunk(speech.in_clip(first), len(kept), self._pipeline.frontend.features(kept))

    def add(self, chunk: Chunk) -> None:
        words, segments = self._pipeline.write(chunk.output, self._places.popleft())
        self._words += words
        self._segments += segments

    def delta(self) -> str:
        texts = [segment.text for segment in self._segments[max(self._told - 1, 0) :]]
        before, self._told = texts[0] if self._told else "", len(self._segments)
        return join_segments(texts)[len(before) :]

    def finish(self, samples: int) -> Transcript:
        text, skipped = join_segments(each.text for each in self._segments), max(samples - self._heard, 0) / self.rate
        return Transcript(text, samples / self.rate, tuple(self._words), tuple(self._segments), None, skipped)

    def _place(self, speech: SpeechChunk, first: int, length: int, start: int, end: int) -> tuple[float, float, int]:
        stride = self._pipeline.stride
        begins, ends, stretch = speech.place(first + min(start * stride, length), first + min(end * stride, length))
        return begins / self.rate, ends / self.rate, stretch
