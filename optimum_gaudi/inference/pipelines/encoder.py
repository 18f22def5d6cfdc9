"""What the pipelines of encoders share: a short clip is one row, and a long one is overlapping windows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ...data.audio.waveforms import Clip, Waveform
from ...execution.runner import Runner
from ...models.frontend import Frontend
from ..engine.request import Chunk
from ..engine.rows import RowBatcher
from ..options import DecodingOptions
from ..segmenters.windows import Windows
from .base import Pipeline, Result
from .sources import ClipStream

_OVERLAP_SHARE = 3 / 8


class EncoderPipeline(Pipeline[Result]):
    batcher: RowBatcher

    def __init__(self, runner: Runner, frontend: Frontend, batcher: RowBatcher, options: DecodingOptions) -> None:
        self.batcher, self.stride = batcher, frontend.samples_per_frame
        super().__init__(runner, frontend, options)

    def configure(self, warnings: list[str] | None) -> None:
        super().configure(warnings)
        seconds: Any = self.options.window_seconds, self.options.whole_seconds
        self.window, self.longest_chunk = (round(each * self.sampling_rate) for each in seconds)
        self.hop = int(self.window * (1 - _OVERLAP_SHARE)) // self.stride * self.stride

    def new_task(self, clip: Clip) -> Any:
        return None

    def warm_up(self, clips: Sequence[Clip] | None, is_online: bool = False) -> None:
        shapes = []
        if clips is None and (is_online or self.runner.plan.is_static):
            shapes = self.batcher.shapes_up_to(self.longest_chunk, is_online)
        elif clips and self.runner.plan.is_static:
            lengths, longest = list(map(self.length_of, clips)), self.longest_chunk
            windows = sum(math.ceil(length / self.hop) for length in lengths if length > longest)
            shapes = self.batcher.shapes_for([length for length in lengths if length <= longest], self.window, windows)
        self.batcher.warm_up(shapes, is_online)


class WindowStream(ClipStream):
    def __init__(self, clip: Clip, samples: int, pipeline: EncoderPipeline[Any]) -> None:
        super().__init__(clip, pipeline)
        self._width, self.frontend = 0 if samples <= pipeline.longest_chunk else pipeline.window, pipeline.frontend
        self._windows = Windows(self._width or pipeline.longest_chunk, pipeline.hop, pipeline.stride)

    def feed(self, samples: Waveform | None) -> Iterator[Chunk]:
        for start, window, _ in self._windows.feed(samples):
            yield Chunk(start, len(window), self.frontend.features(window), self._width)

    def first_frame(self, chunk: Chunk) -> int:
        return chunk.start // self.frontend.samples_per_frame
