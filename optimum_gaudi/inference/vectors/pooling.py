"""From the windows of a clip to one array."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

WINDOW_SECONDS = 20.0
Finish = Callable[[NDArray[np.float32], float], Any]
"""Makes the result of the array and the clip's seconds."""


class Mean:
    """Of one vector per window. All windows of a long clip are equally long."""

    def __init__(self, finish: Finish) -> None:
        self._finish, self._count = finish, 0
        self._sum: Any = 0.0

    def add(self, first_frame: int, row: NDArray[Any]) -> None:
        self._sum, self._count = self._sum + row.astype(np.float64), self._count + 1

    def result(self, seconds: float) -> Any:
        return self._finish((self._sum / self._count).astype(np.float32), seconds)


class Frames:
    """Each frame once, from the window in which it is further from the edge. With `pools`, only their mean is kept."""

    def __init__(self, finish: Finish, pools: bool) -> None:
        self._finish, self._pools, self._count = finish, pools, 0
        self._kept: list[NDArray[Any]] = []
        self._pending: NDArray[Any] | None = None

    def add(self, first_frame: int, row: NDArray[Any]) -> None:
        if self._pending is not None:
            seam = max((first_frame + self._count + len(self._pending)) // 2, self._count)
            self._keep(self._pending[: seam - self._count])
            row = row[max(seam - first_frame, 0) :]
        self._pending = row

    def result(self, seconds: float) -> Any:
        assert self._pending is not None
        self._keep(self._pending)
        array = np.sum(self._kept, 0) / self._count if self._pools else np.concatenate(self._kept)
        return self._finish(array.astype(np.float32, copy=False), seconds)

    def _keep(self, frames: NDArray[Any]) -> None:
        self._kept.append(frames.sum(0, np.float64) if self._pools else frames.copy())
        self._count += len(frames)
