"""Labels, speaker vectors and features: what an encoder gives for a clip, other than text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...data.audio.decoders import AudioError
from ...data.audio.waveforms import Clip
from ...execution.runner import Runner
from ...models.frontend import Frontend
from ..engine.request import Chunk
from ..engine.rows import RowBatcher
from ..options import VECTORS, DecodingOptions
from .encoder import EncoderPipeline, WindowStream


@dataclass(frozen=True)
class Labels:
    scores: dict[str, float]
    """The best first."""
    duration: float
    warnings: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Any, top_k: int, logits: NDArray[Any], seconds: float) -> "Labels":
        """The head is linear in the mean of the frames, so the mean of the windows' `logits` is that of the whole."""
        tensor = torch.from_numpy(logits)
        scores = tensor.sigmoid() if config.problem_type == "multi_label_classification" else tensor.softmax(-1)
        found: dict[str, float] = {}
        for index in tensor.argsort(descending=True, stable=True)[:top_k].tolist():
            found.setdefault(str(config.id2label[index]), float(scores[index]))
        return cls(found, seconds)


@dataclass(frozen=True)
class Embedding:
    array: NDArray[np.float32]
    duration: float
    warnings: tuple[str, ...] = ()


class VectorPipeline(EncoderPipeline[Any]):
    kind = VECTORS

    def __init__(
        self,
        runner: Runner,
        frontend: Frontend,
        batch_size: int | None,
        options: DecodingOptions,
        output: str,
        make_result: Callable[[NDArray[np.float32], float], Any] = Embedding,
        pools: bool = True,
    ) -> None:
        """`output` names the model's. With `pools`, the result is made of its mean over all windows or frames."""
        super().__init__(runner, frontend, RowBatcher(runner, frontend, batch_size, _VectorReader(output)), options)
        self.make_result, self.pools = make_result, pools
        self.fewest_frames = 1 if output == "last_hidden_state" else runner.model.fewest_frames()

    def stream(self, clip: Clip, samples: int) -> WindowStream:
        return _VectorStream(clip, samples, self)


@dataclass(frozen=True)
class _VectorReader:
    name: str

    def select(self, outputs: Any, tasks: Sequence[Any]) -> list[torch.Tensor]:
        return [outputs[self.name].float()]

    def row(self, columns: Sequence[NDArray[Any]], frames: int, task: Any) -> NDArray[Any]:
        return columns[0][:frames] if columns[0].ndim == 2 else columns[0]


class _VectorStream(WindowStream):
    """A window gives one vector, or frames. Each frame is kept from the window in which it is further from the edge."""

    def __init__(self, clip: Clip, samples: int, pipeline: VectorPipeline) -> None:
        super().__init__(clip, samples, pipeline)
        self._pipeline, self._kept, self._count = pipeline, list[NDArray[Any]](), 0
        self._pending: NDArray[Any] | None = None

    def add(self, chunk: Chunk) -> None:
        if (rows := chunk.output).ndim == 1:
            return self._keep(rows[None])
        if self._pending is not None:
            seam = max((self.first_frame(chunk) + self._count + len(self._pending)) // 2, self._count)
            self._keep(self._pending[: seam - self._count])
            rows = rows[max(seam - self.first_frame(chunk), 0) :]
        self._pending = rows

    def finish(self, samples: int) -> Any:
        seconds = samples / self.rate
        if self.frontend.count_frames([samples])[0] < self._pipeline.fewest_frames:
            raise AudioError(f"{self.clip.id} has {seconds:.3f} s of audio, too little for this model. Leave it out.")
        if self._pending is not None:
            self._keep(self._pending)
        array = np.sum(self._kept, 0) / self._count if self._pipeline.pools else np.concatenate(self._kept)
        return self._pipeline.make_result(array.astype(np.float32, copy=False), seconds)

    def _keep(self, rows: NDArray[Any]) -> None:
        self._kept.append(rows.sum(0, np.float64) if self._pipeline.pools else rows.copy())
        self._count += len(rows)
