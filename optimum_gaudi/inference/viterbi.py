"""Labelling a sequence when each change of label has a cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def cheapest_path(costs: NDArray[Any], changes: Sequence[float]) -> list[int]:
    """A column for each row of `costs`. `changes` has the cost of changing columns between each two rows."""
    totals, columns, origins = costs[0], np.arange(costs.shape[1]), []
    for row, change in zip(costs[1:], changes, strict=True):
        changed = totals.min() + change
        origins.append(np.where(totals <= changed, columns, totals.argmin()))
        totals = np.minimum(totals, changed) + row
    path = [int(totals.argmin())]
    for origin in reversed(origins):
        path.append(int(origin[path[-1]]))
    return path[::-1]
