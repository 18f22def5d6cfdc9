"""The peak memory of a process together with its workers."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_INTERVAL_SECONDS = 0.1


@contextmanager
def watching_memory() -> Iterator[list[int]]:
    """Gives samples in bytes, on Linux. Taking them slows the work, so this is for a pass that is not timed."""
    samples, is_over = [0], threading.Event()

    def watch() -> None:
        while not is_over.wait(_INTERVAL_SECONDS):
            with suppress(OSError, IndexError):  # A worker has just ended.
                samples.append(_in_use(os.getpid()))

    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        is_over.set()
        thread.join()


def _in_use(pid: int) -> int:
    """A page counts once. Libraries' pages count in full for the first process, whoever else has them loaded."""
    workers = [each for task in Path(f"/proc/{pid}/task").iterdir() for each in (task / "children").read_text().split()]
    own = _figures(pid)
    files = own["Rss"] - own["Anonymous"]
    return 1024 * (files + own["Pss_Anon"] + sum(_figures(each)["Pss_Anon"] for each in workers))


def _figures(pid: int | str) -> dict[str, int]:
    rows = (line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    return defaultdict(int, {row[0].rstrip(":"): int(row[1]) for row in rows})
