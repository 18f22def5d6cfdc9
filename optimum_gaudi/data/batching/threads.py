"""Decoding beside the model's work. The decoders and the resampler release the GIL."""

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
    """With no more threads than torch may use, which in a loader's worker is one."""
    if (threads := min(len(items), torch.get_num_threads(), _MOST_THREADS)) <= 1:
        return [work(item) for item in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))
