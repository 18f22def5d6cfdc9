"""`merge`: the folder of a job's shards becomes the output that one job would have written."""

from typing import Any

from ..errors import UsageError
from ..stores import checked
from .commands import Results
from .evaluation import Evaluation
from .filtering import Filtering
from .shards import spreading
from .shards.merging import StoredRun
from .shards.store import Store

_KINDS: dict[str, Any] = {"evaluate": Evaluation, "filter": Filtering}


def merge(
    folder: Any,
    output: spreading.Place = None,
    format: str | None = None,
    overwrite: bool = False,
    max_cer: float | None = None,
) -> Any:
    first = StoredRun(Store(folder := checked(folder)))
    runs = [first, *(StoredRun(Store(folder, model)) for model in range(1, first.header["models"]))]
    delivery, place = first.header["delivery"], None if output is None else checked(output)
    flags = {name: value for name, value in (("format", format), ("max_cer", max_cer)) if value is not None}
    for name in flags.keys() - delivery.keys():
        raise UsageError(f"The results of {delivery['command']} have no --{name}. Drop it.")
    kind = _KINDS.get(delivery["command"], Results)
    return spreading.with_warnings_told(spreading.merge(runs, kind, place, overwrite, **flags))
