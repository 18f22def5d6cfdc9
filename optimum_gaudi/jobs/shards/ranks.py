"""The processes that torchrun has started. In its key-value store they note only their job, and how they ended."""

import os
import uuid
from datetime import timedelta

import torch.distributed as dist

from ...errors import UsageError, first_line
from ...log import logger

_MEETING, _WORKING = timedelta(minutes=10), timedelta(days=365)


class Ranks:
    def __init__(self, job: str) -> None:
        try:
            store, self.rank, self.size = next(dist.rendezvous("env://", timeout=_MEETING))
            self._store = dist.PrefixStore(f"optimum-gaudi/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
            self._store.set(f"job/{self.rank}", job)
            self._store.compare_set("run", "", uuid.uuid4().hex)
            self.run = self._store.get("run").decode()
            self.have_one_job = len({self._store.get(f"job/{rank}") for rank in range(self.size)}) == 1
            self._store.set(f"met/{self.rank}", "")
            if self.rank == 0:  # It may hold the store, and have nothing to do.
                self._store.wait([f"met/{rank}" for rank in range(self.size)])
        except (RuntimeError, ValueError) as error:
            raise UsageError(
                f"The job's processes did not meet ({first_line(error)}). Check MASTER_ADDR, or unset WORLD_SIZE."
            ) from error
        self.share_a_machine = os.environ.get("LOCAL_WORLD_SIZE") == str(self.size)
        if not self.have_one_job:
            logger.info("The processes were given different inputs, models or outputs, so each does its own job.")

    def finish(self, problem: str = "") -> None:
        """The first waits for the others, and raises the first `problem` that any had. The others say nothing."""
        try:
            self._store.set(f"end/{self.rank}", problem)
            if self.rank == 0 and not problem:
                self._store.wait(keys := [f"end/{rank}" for rank in range(self.size)], _WORKING)
                problems = enumerate(self._store.get(key).decode() for key in keys)
                problem = next((f"In process {rank}: {each}" for rank, each in problems if each), "")
        except RuntimeError:
            if self.rank == 0:
                raise
        if problem and self.rank == 0:
            raise UsageError(problem)
