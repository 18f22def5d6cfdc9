"""What the jobs have in common, wherever they run."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..data.corpora.inputs import Inputs
from ..data.utterance import Utterance
from .driver import Job, Run
from .outputs import Output


class Work(ABC):
    """A command with its flags. Dask's workers get it pickled."""

    def __init__(self, jobs: Sequence[Job], delivery: Mapping[str, Any], reading: Mapping[str, Any]) -> None:
        """There is a job per model. A merge has only what the shards noted: those, and the `delivery`."""
        self.jobs = jobs
        self.delivery = dict(delivery)
        """The `command`, and those of its flags that say what becomes of the results, as JSON."""
        self.reading = dict(reading)
        """The `inputs`, and the flags that say how to read them."""

    @property
    def needs_one_process(self) -> str | None:
        """The flag, if one has been given that cannot be divided or used on a stream."""
        return None

    @abstractmethod
    def inputs(self) -> Inputs: ...

    @abstractmethod
    def check(self, path: Path | None, is_many: bool = False) -> None:
        """Refuses an output of the wrong kind, before the clips are known."""

    def check_for_shards(self, folder: Path) -> None:
        """As `check`, for the folder that a shard writes to."""
        self.check(folder)

    @abstractmethod
    def outputs(self, stack: ExitStack, clips: Sequence[Utterance], path: Path | None, overwrite: bool) -> list[Output]:
        """One per job."""

    @abstractmethod
    def deliver(
        self, clips: Sequence[Utterance], path: Path | None, overwrite: bool, stored: Sequence[Run] | None = None
    ) -> dict[str, Any]:
        """Runs the jobs, or takes each one's `stored` results. Returns what the command's function does."""

    @abstractmethod
    def encoded(self, pipeline: Any, clip: Utterance, result: Any) -> Any:
        """A result as JSON, for a shard to store."""

    @abstractmethod
    def decoded(self, row: Any) -> Any:
        """What `deliver` needs of that."""
