"""The host workers that read audio."""

from collections.abc import Iterable

import torch

from ..workers.pool import CAN_FORK, Pool, Processes, Threads, WorkerError
from .audio.decoders import AudioError

_MOST_THREADS = 4  # More only fight the caller for the GIL.


def host_pool(workers: int, inherited: Iterable[object], threads: int = 0) -> Pool:
    """So many processes, each with one of torch's threads. With none, or off Linux, threads of this process."""
    if workers and CAN_FORK:
        return Processes(workers, inherited, _one_thread)
    return Threads(min(workers or threads, _MOST_THREADS))


def killed_its_worker(name: object, error: WorkerError) -> AudioError:
    return AudioError(f"The worker that read {name} {error}. Convert it to WAV or FLAC, or leave it out.")


def _one_thread() -> None:
    torch.set_num_threads(1)
