"""Transcribing with a CTC head."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from ...data.audio.waveforms import Clip, Waveform
from ...data.batching.buckets import Shape
from ...data.text.vocabulary import LabelEncoder
from ...errors import UsageError
from ...execution.runner import Runner
from ...models.frontend import Frontend
from ..batches import BatchedEngine
from ..options import DecodingOptions
from ..transcript import Transcript
from .decoding import GreedyDecoder, Transcription
from .stitching import Frames


class CTCEngine(BatchedEngine[Transcript]):
    default_window_seconds = 8.0

    def __init__(
        self, runner: Runner, frontend: Frontend, tokenizer: Any, batch_size: int | None, options: DecodingOptions
    ) -> None:
        self.language = getattr(tokenizer, "target_lang", None)
        if options.task is not None or options.language not in (None, self.language):
            raise UsageError("A CTC model takes no task, and its language is that of its adapter. Name neither.")
        options.refuse("a CTC model", "vad", "temperature", "beam_size", "prompt", "hotwords")
        super().__init__(runner, frontend, batch_size, options.window_seconds)
        self._decode = GreedyDecoder(tokenizer, self.stride / self.sampling_rate)

    def collector(self) -> Transcription:
        return Transcription(self._decode)

    def spaced_like(self, reference: str, text: str) -> str:
        return self._encoder.spaced_like(reference, text)

    def unpadded_inputs(self, excerpts: Sequence[tuple[Clip, Waveform]]) -> list[dict[str, Tensor]]:
        cut = (waveform[: self._unpadded_length(len(waveform), self.sampling_rate // 10)] for _, waveform in excerpts)
        name = self.frontend.input_name
        return [{name: self._filler_batch(Shape(1, len(waveform)), [waveform])[name]} for waveform in cut]

    @cached_property
    def _encoder(self) -> LabelEncoder:
        return LabelEncoder(self._decode.tokenizer)

    def _read(self, outputs: Any, frames: list[int]) -> list[Frames]:
        ids, probabilities = outputs.logits.argmax(-1).cpu(), outputs.logits.float().softmax(-1).amax(-1).cpu()
        # Copies: a small tensor that is kept would pin the allocator's large blocks around it.
        return [
            Frames(ids[row, :count].numpy().astype("int32"), probabilities[row, :count].numpy().copy())
            for row, count in enumerate(frames)
        ]
