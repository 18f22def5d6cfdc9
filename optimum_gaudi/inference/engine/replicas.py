"""On a CPU, one process per core runs the model. No core then waits for another, as threads do at every operator."""

from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager
from typing import Any

import torch

from ...backends.layers import is_hooked
from ...data.audio.decoders import AudioError
from ...data.hosts import host_pool
from ...execution.runner import Runner
from ...workers.cores import default_workers
from ...workers.pool import CAN_FORK, Pool, WorkerError
from .request import Chunk, Offer, Request, Rows, Usage
from .rows import RowBatcher

# With less for each than so many times the longest batch, the others would mostly wait for the last to end.
_PIECES_EACH = 2


@contextmanager
def with_replicas(batcher: Any, runner: Runner, workers: int | None, inherited: Sequence[object]) -> Iterator[Any]:
    """For one run. By default there are no more than torch has threads. A hook would be called in the wrong process."""
    count = min(default_workers(), torch.get_num_threads()) if workers is None else workers
    is_plain_cpu = runner.backend.is_synchronous and not runner.plan.is_static and not torch.is_autocast_enabled("cpu")
    # A decoder gains nothing: its step is bound by the memory's speed, and each copy would read all weights for it.
    if (
        count < 2
        or not isinstance(batcher, RowBatcher)
        or not (CAN_FORK and is_plain_cpu)
        or any(map(is_hooked, runner.model.modules()))
    ):
        yield batcher
    else:
        with closing(Replicas(batcher, runner, count, inherited)) as replicas:
            yield replicas


class Replicas:
    """A batcher that hands another's batches to forks, which share its weights, once there is enough for them all."""

    order: Any = "input"
    has_free_rows = False

    def __init__(self, batcher: RowBatcher, runner: Runner, count: int, inherited: Sequence[object]) -> None:
        self._batcher, self._runner, self._count, self._inherited = batcher, runner, count, inherited
        self.lookahead, self.rows_for = max(batcher.lookahead, 2 * _PIECES_EACH * count), batcher.rows_for
        self._running = dict[Future[Any], tuple[Rows, bool]]()
        """Each batch, and whether it has killed a worker before."""
        self._pool: Pool | None = None

    @property
    def usage(self) -> Usage:
        return self._batcher.usage

    @property
    def is_busy(self) -> bool:
        return bool(self._running) or self._batcher.is_busy

    @property
    def has_room(self) -> bool:
        return len(self._running) < self._count if self._pool else self._batcher.has_room

    def step(self, offers: Sequence[Offer]) -> None:
        batcher, count = self._batcher, self._count
        if not (self._pool or batcher.is_busy) and offers and batcher.pieces(offers) >= _PIECES_EACH * count:
            self._pool = host_pool(count, [batcher, *self._inherited])
        if not self._pool:
            batcher.step(offers)
        elif offers:
            self._start(batcher.take(offers), False)
        else:
            self._finish_one()

    def drain(self) -> None:
        """The caller may be about to change the weights, which the forks would not see."""
        if self._runner.model.training:
            while self._running:
                self._finish_one()
            self.close()
        self._batcher.drain()

    def drop(self, request: Request) -> None:
        self._batcher.drop(request)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def _start(self, rows: Rows, is_suspect: bool) -> None:
        assert self._pool
        work = _compute, self._batcher, [chunk for _, chunk in rows], [request.task for request, _ in rows]
        self._running[self._pool.submit(*work, audio_seconds=None)] = rows, is_suspect

    def _finish_one(self) -> None:
        for future in wait(self._running, return_when=FIRST_COMPLETED).done:
            rows, is_suspect = self._running.pop(future)
            if not isinstance(error := future.exception(), WorkerError):
                outputs, usage = future.result()
                self.usage.add(usage)
                for (request, chunk), output in zip(rows, outputs, strict=True):
                    request.complete(chunk, output)
            elif is_suspect:
                name, remedy = rows[0][0].source.name, "If memory ran out, lower --workers."
                rows[0][0].end(AudioError(f"The worker that ran the model on {name} {error}. {remedy}"))
            else:
                for row in rows:
                    self._start([row], True)


def _compute(batcher: RowBatcher, chunks: Sequence[Chunk], tasks: Sequence[Any]) -> tuple[list[Any], Usage]:
    batcher.usage = Usage()
    return batcher.compute(chunks, tasks), batcher.usage
