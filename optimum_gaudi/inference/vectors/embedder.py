"""A clip's speaker vector, or the features of one layer."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...execution.runner import Runner
from ...models.frontend import Frontend
from ..batches import BatchedEngine
from .pooling import WINDOW_SECONDS, Frames, Mean


class Embedding(NamedTuple):
    array: NDArray[np.float32]
    duration: float


class SpeakerEmbedder(BatchedEngine[Embedding]):
    default_window_seconds = WINDOW_SECONDS

    def __init__(
        self, runner: Runner, frontend: Frontend, batch_size: int | None, window_seconds: float | None
    ) -> None:
        super().__init__(runner, frontend, batch_size, window_seconds)
        self.fewest_frames = runner.model.fewest_frames()

    def collector(self) -> Mean:
        return Mean(Embedding)

    def _read(self, outputs: Any, frames: list[int]) -> list[Any]:
        return list(outputs.embeddings.float().cpu().numpy()[: len(frames)])


class LayerEmbedder(BatchedEngine[Embedding]):
    default_window_seconds, fewest_frames = WINDOW_SECONDS, 1

    def __init__(
        self, runner: Runner, frontend: Frontend, batch_size: int | None, window_seconds: float | None, pools: bool
    ) -> None:
        super().__init__(runner, frontend, batch_size, window_seconds)
        self._pools = pools

    def collector(self) -> Frames:
        return Frames(Embedding, self._pools)

    def _read(self, outputs: Any, frames: list[int]) -> list[Any]:
        states = outputs.last_hidden_state.float().cpu().numpy()
        return [states[row, :count] for row, count in enumerate(frames)]
