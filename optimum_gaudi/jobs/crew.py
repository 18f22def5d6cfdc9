"""One job on several processes. The first reads the inputs and writes the output, and all of them run the model."""

import heapq
import os
import pickle
import socket
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist

from ..checkpoints import Checkpoint
from ..data.audio.decoders import AudioError
from ..data.audio.waveforms import Clip
from ..errors import UsageError, first_line
from ..inference.engine.request import Usage
from ..inference.pipelines.base import Pipeline
from ..inference.pipelines.sources import Then
from ..log import logger
from .links import SILENCE, Link, Signal

_GO_ON = "Run the command again, with any number of processes; --output keeps what was finished."


class _Report(NamedTuple):
    """Follows a process's last result."""

    usage: Usage
    seconds: float


class _Failure(NamedTuple):
    message: str


class Crew:
    """With no links it is one process by itself."""

    def __init__(self, links: Sequence[Link] = (), is_leader: bool = True, spans_machines: bool = False) -> None:
        self.links, self.is_leader, self._spans_machines = links, is_leader, spans_machines

    def share(self, name: str, load: Callable[[], Pipeline[Any]], clips: Sequence[Clip]) -> "SharedRun":
        """Every process loads the model, and gets about as much audio."""
        owners = owners_by_duration([clip.duration for clip in clips], len(self.links) + 1)
        weights = Checkpoint(name).weights_digest() if self._spans_machines else None
        for link in self.links:
            share = [clip for clip, owner in zip(clips, owners, strict=True) if owner == link.peer]
            link.send(pickle.dumps((name, load, weights, share)))
        return SharedRun(load(), clips, owners, self.links)

    def follow(self) -> int:
        """What every process but the first does. Returns its exit status: the first one speaks for the job."""
        (link,) = self.links
        while (order := link.inbox.get()) is not Signal.END:
            try:
                _carry_out(link, *pickle.loads(order))
            except UsageError as error:
                link.send(_Failure(str(error)))
        return 2 if link.is_lost else 0


def _carry_out(
    link: Link, name: str, load: Callable[[], Pipeline[Any]], weights: str | None, clips: Sequence[Clip]
) -> None:
    if not clips:
        link.send(_Report(Usage(), 0.0))
        return
    if weights is not None and weights != Checkpoint(name).weights_digest():
        raise UsageError(f"{name} has other weights on {socket.gethostname()}. Copy the first machine's.")
    if (pipeline := load()).measure is not None:
        raise UsageError("Measuring for FP8 takes one process. Run it without torchrun.")
    for result in pipeline.run(clips):
        if link.has_ended:
            return
        link.send(result)
    link.send(_Report(pipeline.batcher.usage, time.perf_counter() - pipeline.batcher.usage.started))


class SharedRun:
    def __init__(
        self, pipeline: Pipeline[Any], clips: Sequence[Clip], owners: Sequence[int], links: Sequence[Link]
    ) -> None:
        self.pipeline, self._clips, self._owners, self._links = pipeline, clips, owners, links
        self.usage, self.seconds = Usage(), 0.0
        """Afterwards: that of all processes, and the time that the slowest took after its warm-up."""

    def results(self, then: Then) -> Generator[Any, None, None]:
        """For each clip in input order, its AudioError or what `then` makes of its result."""
        due, own = deque(self._owners), deque[Any]()
        mine = [clip for clip, owner in zip(self._clips, due, strict=True) if not owner]

        def following() -> Any:
            clip, owner = self._clips[-len(due)], due.popleft()
            result = self._from(owner) if owner else own.popleft()
            return then(clip, result) if owner and not isinstance(result, AudioError) else result

        with self.pipeline.runner.exclusive(), closing(self.pipeline.run(mine, then)) as results:
            for result in results:
                own.append(result)
                while due and (not self._links[due[0] - 1].inbox.empty() if due[0] else own):
                    yield following()
            self.usage = self.pipeline.batcher.usage
            self.seconds = time.perf_counter() - self.usage.started
        while due:
            yield following()
        for report in [self._from(link.peer) for link in self._links]:
            self.usage.add(report.usage)
            self.seconds = max(self.seconds, report.seconds)

    def _from(self, rank: int) -> Any:
        message = self._links[rank - 1].inbox.get()
        if message is Signal.END:
            raise UsageError(f"Process {rank} ended before its share was done. {_GO_ON}")
        if isinstance(message, _Failure):
            raise UsageError(f"In process {rank}: {message.message}")
        return message


def owners_by_duration(durations: Sequence[float], processes: int) -> list[int]:
    """From the longest down, each goes to the process that has least so far."""
    owners, loads = [0] * len(durations), [(0.0, rank) for rank in range(processes)]
    for index in sorted(range(len(durations)), key=lambda index: -durations[index]) if processes > 1 else ():
        load, owners[index] = loads[0]
        heapq.heapreplace(loads, (load + durations[index], owners[index]))
    return owners


@contextmanager
def joined(job: object) -> Iterator[Crew]:
    """With the other processes that a launcher started. Unless all have the same `job`, each does its own."""
    size = int(os.environ["WORLD_SIZE"])
    logger.info("Joining %d processes.", size)
    jobs: list[Any] = [None] * size
    with ExitStack() as stack:
        try:
            dist.init_process_group("gloo", timeout=SILENCE)
            stack.callback(dist.destroy_process_group)
            dist.all_gather_object(jobs, (job, socket.gethostname()))
        except (RuntimeError, ValueError) as error:
            raise UsageError(
                f"The job's {size} processes did not meet ({first_line(error)}). Check MASTER_ADDR and "
                "GLOO_SOCKET_IFNAME, or unset WORLD_SIZE to run alone."
            ) from error
        if any(other != job for other, _ in jobs):
            logger.info("The processes were given different inputs, models or outputs, so each does its own job.")
            stack.close()
            yield Crew()
            return
        links = [Link(peer) for peer in (range(1, size) if dist.get_rank() == 0 else [0])]
        for link in links:
            stack.callback(link.close)
        yield Crew(links, dist.get_rank() == 0, len({host for _, host in jobs}) > 1)
