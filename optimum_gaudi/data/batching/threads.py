"""Decoding beside the model's work. The decoders and the resampler release the GIL."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 4  # More only fight the caller for the GIL.


def prefetched(items: Iterator[Item]) -> Iterator[Item]:
    """`items`, each made in a thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if (threads := min(len(items), decoding_threads())) <= 1:
        return [work(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def decoding_threads() -> int:
    """As many as torch may use, which in a loader's worker is one.

    torchrun sets that to one as well, so its processes take their share of the machine's cores instead.
    """
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    if ranks.isdecimal() and torch.utils.data.get_worker_info() is None:
        return min(available_cores() // max(int(ranks), 1), _MOST_THREADS)
    return min(torch.get_num_threads(), _MOST_THREADS)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
