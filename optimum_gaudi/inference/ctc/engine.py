"""Transcribing with a CTC head."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ...backends.memory import explained_if_out_of_memory
from ...data.audio.waveforms import Clip, Waveform, sample_count
from ...data.batching.buckets import Shape, plan_buckets, round_up_to_ladder
from ...data.batching.threads import prefetched
from ...data.text.vocabulary import LabelEncoder
from ...errors import UsageError
from ...execution.runner import Runner
from ...execution.warm_up import warm_up
from ...log import logger
from ...models.frontend import Frontend
from ..batches import BatchedEngine
from ..options import DecodingOptions
from ..transcript import Transcript
from .decoding import GreedyDecoder
from .windows import Frames, Window, slide, stitch

ONE_PASS_SECONDS = 40
"""Clips up to this length are heard whole, as stock transformers hears them."""
WINDOW_SECONDS = 8.0
_OVERLAP_SHARE = 3 / 8
_STATIC_BUCKETS = 8


class CTCEngine(BatchedEngine):
    def __init__(
        self, runner: Runner, frontend: Frontend, tokenizer: Any, batch_size: int | None, options: DecodingOptions
    ) -> None:
        window_seconds, rate = options.window_seconds, frontend.sampling_rate
        if options.task is not None or options.language not in (None, getattr(tokenizer, "target_lang", None)):
            raise UsageError("A CTC model takes no task, and its language is that of its adapter. Name neither.")
        options.refuse("a CTC model", "vad", "temperature", "beam_size", "prompt", "hotwords")
        if window_seconds is not None and not 1 <= window_seconds <= 600:
            raise UsageError(f"The window is {window_seconds} s. Choose from 1 to 600 seconds.")
        if runner.plan.layers and runner.plan.layers.magnifies_rounding:
            if (batch_size or 1) > 1:
                logger.info(
                    "In %s each clip is heard by itself, whatever the batch size.", runner.plan.layers.precision
                )
            batch_size = 1
        super().__init__(runner, frontend, batch_size)
        self._model, self._stride = runner.model, frontend.samples_per_frame
        self._window = round((window_seconds or WINDOW_SECONDS) * rate)
        self._hop = int(self._window * (1 - _OVERLAP_SHARE)) // self._stride * self._stride
        self.longest_row = self._window if window_seconds else ONE_PASS_SECONDS * rate
        self._decode = GreedyDecoder(tokenizer, self._stride / rate)
        self.language = getattr(tokenizer, "target_lang", None)
        self._shapes: list[Shape] = []
        self._warm_shapes: set[Shape] = set()

    def spaced_like(self, reference: str, text: str) -> str:
        return self._encoder.spaced_like(reference, text)

    def unpadded_inputs(self, excerpts: Sequence[tuple[Clip, Waveform]]) -> list[dict[str, Tensor]]:
        cut = (waveform[: self._unpadded_length(len(waveform), self.sampling_rate // 10)] for _, waveform in excerpts)
        name = self.frontend.input_name
        return [{name: self._filler_batch(Shape(1, len(waveform)), [waveform])[name]} for waveform in cut]

    @cached_property
    def _encoder(self) -> LabelEncoder:
        return LabelEncoder(self._decode.tokenizer)

    def _prepare(self, clips: Sequence[Clip], lengths: Sequence[int]) -> None:
        self._model = self.runner.prepare()
        if not self.is_static:
            return
        # Rows and widths come from fixed ladders, so that later calls meet the same shapes again.
        short = [round_up_to_ladder(length, self.sampling_rate) for length in lengths if length <= self.longest_row]
        windows = sum(math.ceil(length / self._hop) for length in lengths if length > self.longest_row)
        rows = self._rows_for(0, len(short) + windows)
        shapes = set(plan_buckets(short, rows, _STATIC_BUCKETS - bool(windows)).shapes)
        shapes |= {Shape(rows, round_up_to_ladder(self._window, self.sampling_rate))} if windows else set()
        warm_up(self.runner, shapes - self._warm_shapes, self._filler_batch, self._predict, training=False)
        self._shapes = sorted(shapes)
        self._warm_shapes |= shapes

    def _shape_for(self, longest: int, clips: int) -> Shape:
        if self.is_static:
            return next(shape for shape in self._shapes if shape.samples >= longest)
        return Shape(self._rows_for(longest, clips), longest)

    def _transcribe_batch(
        self, batch: Mapping[str, Tensor], lengths: list[int], clips: Sequence[Clip]
    ) -> list[Transcript]:
        rows = zip(self._frames(batch, lengths), lengths, strict=True)
        return [self._decode(frames, length / self.sampling_rate) for frames, length in rows]

    def _transcribe_long(self, clip: Clip) -> Transcript:
        expected, end = math.ceil(sample_count(clip, self.sampling_rate) / self._hop), 0
        windows = slide(clip.blocks(self.sampling_rate), self._window, self._hop, self._stride)

        def batches() -> Iterator[tuple[Shape, list[Window], dict[str, Any]]]:
            while some := list(islice(windows, self._shape_for(self._window, expected).rows)):
                shape = self._shape_for(self._window, len(some))
                yield shape, some, self._filler_batch(shape, [window.samples for window in some])

        def window_frames() -> Iterator[tuple[int, Frames]]:
            nonlocal end
            for shape, some, batch in prefetched(batches()):
                lengths = [len(window.samples) for window in some]
                self.usage.count(shape, lengths)
                end = some[-1].start + lengths[-1]
                yield from zip(
                    [window.start // self._stride for window in some], self._frames(batch, lengths), strict=True
                )

        frames = stitch(window_frames(), self._decode.tokenizer.pad_token_id)
        return self._decode(frames, end / self.sampling_rate)

    def _frames(self, batch: Mapping[str, Tensor], lengths: list[int]) -> list[Frames]:
        """The real frames of the first rows, which have so many samples."""
        ids, probabilities = self._predict(batch)
        # Copies: a small tensor that is kept would pin the allocator's large blocks around it.
        return [
            Frames(ids[row, :count].numpy().astype("int32"), probabilities[row, :count].numpy().copy())
            for row, count in enumerate(self.frontend.count_frames(lengths))
        ]

    @torch.no_grad()
    def _predict(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The likeliest token of each frame `[B, T]` and its probability, on the host."""
        with explained_if_out_of_memory("Lower --batch_size or --window_seconds."):
            names = [self.frontend.input_name, "attention_mask"]
            if not self.is_static and batch["attention_mask"][:, -1:].all():
                names.pop()
            inputs = {name: batch[name].to(self._model.device) for name in names}
            logits = self.runner.forward(self._model, inputs).logits
            return logits.argmax(-1).cpu(), logits.float().softmax(-1).amax(-1).cpu()
