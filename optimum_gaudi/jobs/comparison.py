"""Whether one model's error rate really differs from another's on the same clips."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.text.scoring import Score

RESAMPLES, CONFIDENCE = 2000, 0.95


def difference(scores: Sequence[Score], baseline: Sequence[Score]) -> dict[str, Any]:
    """In "wer" and "cer", each with the interval of a paired bootstrap over clips. One clip has no interval."""
    pairs = zip(scores, baseline, strict=True)
    counts = np.array(
        [(a.errors - b.errors, a.character_errors - b.character_errors, a.words, a.characters) for a, b in pairs], float
    )
    random, size = np.random.default_rng(0), len(counts)
    sums = np.array([np.bincount(random.integers(size, size=size), minlength=size) @ counts for _ in range(RESAMPLES)])
    tail = (1 - CONFIDENCE) / 2
    intervals = np.quantile(sums[:, :2] / sums[:, 2:].clip(min=1), [tail, 1 - tail], axis=0).T.tolist()
    result: dict[str, Any] = {}
    for index, name in enumerate(("wer", "cer")):
        result[name] = float(counts[:, index].sum() / counts[:, index + 2].sum())
        result[f"{name}_interval"] = intervals[index] if size > 1 else None
    return result
