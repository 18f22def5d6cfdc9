"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MOST_WORKERS = 32
"""By default. Each takes time to start, and so many decode even Opus faster than a card transcribes."""
_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def own_cores() -> int:
    """Its share of what its affinity and its container allow, where a launcher has started several ranks here."""
    ranks = max([1, *(int(count) for name in _RANKS if (count := os.environ.get(name, "")).isdecimal())])
    own = _affinity(0)
    together = max(own, _affinity(os.getppid())) if ranks > 1 else own  # The launcher may have pinned each rank.
    return max(min(own, min([together, *_quotas()]) // ranks), 1)


def default_workers() -> int:
    return min(own_cores(), MOST_WORKERS)


def _affinity(process: int) -> int:
    with suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(process))
    return os.cpu_count() or 1


def _quotas() -> Iterator[int]:
    """In cores: those of its control groups and of all above them, in either version."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for group in (path := Path(name.lstrip("/")), *path.parents):
            with suppress(OSError, ValueError):  # No such group in a container, or no limit.
                texts = " ".join((_GROUPS / controllers / group / file).read_text() for file in files)
                quota, period = map(int, texts.split())
                if quota > 0:
                    yield math.ceil(quota / period)
