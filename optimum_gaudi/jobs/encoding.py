"""Each kind of result as JSON, with nothing rounded. Shards store them so, as a pickle could run code."""

import base64
import io
from typing import Any

import numpy as np

from ..inference.pipelines.align.aligner import Alignment
from ..inference.pipelines.vectors import Embedding, Labels
from ..inference.transcript import Transcript


def encoded(result: Any) -> dict[str, Any]:
    if isinstance(result, Labels):
        return dict(vars(result))
    if isinstance(result, Embedding):
        np.save(file := io.BytesIO(), result.array)
        return vars(result) | {"array": base64.b64encode(file.getvalue()).decode()}
    if isinstance(result, Alignment):
        own = {"unspelled": sorted(result.unspelled), "abbreviated": sorted(result.abbreviated)}
        return result.to_row() | own | {"untranscribed": result.untranscribed}
    return result.to_row()


def decoded(row: dict[str, Any]) -> Any:
    if "scores" in row:
        return Labels(row["scores"], row["duration"], tuple(row["warnings"]))
    if "array" in row:
        array = np.load(io.BytesIO(base64.b64decode(row["array"])), allow_pickle=False)
        return Embedding(array, row["duration"], tuple(row["warnings"]))
    transcript = Transcript.from_row(row)
    if "untranscribed" not in row:
        return transcript
    own: Any = {name: frozenset(row[name]) for name in ("unspelled", "abbreviated")}
    return Alignment(**vars(transcript), **own, untranscribed=[(start, end) for start, end in row["untranscribed"]])
