"""Meeting every planned shape before the work that counts."""

import time
from collections.abc import Callable, Iterable

from torch import Tensor

from ..data.batching.buckets import Shape
from ..log import logger
from .runner import Runner


def warm_up(
    runner: Runner,
    shapes: Iterable[Shape],
    filler_batch: Callable[[Shape], dict[str, Tensor]],
    step: Callable[[dict[str, Tensor]], object],
    training: bool,
) -> None:
    """Run `step` on filler of each shape. The largest goes first, so that a lack of memory shows at once."""
    with runner.warming_up(training):
        for shape in sorted(shapes, key=lambda shape: -shape.rows * shape.samples):
            started, batch = time.perf_counter(), filler_batch(shape)
            # The copies around a replay form other recipes than those around the capture.
            for _ in range(2):
                step(batch)
            runner.backend.synchronize()
            logger.info(
                "Warmed up %s on %d x %d samples in %.1f s; %s.",
                "training" if training else "inference",
                shape.rows,
                shape.samples,
                time.perf_counter() - started,
                runner.backend.monitor.describe_memory(),
            )
