"""`merge`: the folder of a job's shards becomes the output that one job would have written."""

from typing import Any

from ..errors import UsageError
from ..stores import checked
from .commands import Results
from .evaluation import Evaluation
from .shards import spreading
from .shards.merging import StoredRun
from .shards.store import Store


def merge(folder: Any, output: spreading.Place = None, format: str | None = None, overwrite: bool = False) -> Any:
    first = StoredRun(Store(folder := checked(folder)))
    runs = [first, *(StoredRun(Store(folder, model)) for model in range(1, first.header["models"]))]
    delivery, place = first.header["delivery"], None if output is None else checked(output)
    if format and "format" not in delivery:
        raise UsageError(f"The results of {delivery['command']} have no --format. Drop it.")
    kind = Evaluation if delivery["command"] == "evaluate" else Results
    flags = {"format": format} if format else {}
    return spreading.with_warnings_told(spreading.merge(runs, kind, place, overwrite, **flags))
