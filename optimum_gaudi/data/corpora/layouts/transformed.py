"""A `Dataset` with a transform, whose rows are what `dataset[i]` gives and not what is stored."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from ....errors import UsageError, first_line
from ...audio.decoders import Decoder
from ...audio.in_memory import digest_of_value, open_value
from ...text.tables import Table, column_key
from ...utterance import Utterance
from .common import ReadOptions
from .rows import audio_column, utterances_in


def transformed_utterances(
    dataset: Any, split: str | None, name: str, locate: Callable[[str], str], options: ReadOptions
) -> list[Utterance]:
    """Each row is asked for once now, and again whenever its audio is needed."""
    place = f"{name}, {split}" if split else name
    columns = list(_row(dataset, 0, place)) if len(dataset) else []
    keys = [column_key(column) for column in columns]
    if not keys:
        return []
    is_usual = "audio" in keys and options.audio_column is None
    audio = keys.index("audio") if is_usual else audio_column(Table(place, keys, iter(())), options)

    def cell(index: int, column: str, value: Any) -> Any:
        if column == columns[audio] and not isinstance(value, str | None):
            held = _as_mapping(value, place)
            if held.get("bytes") is None and held.get("array") is None:
                return held.get("path")
            return held.get("path") or "-".join(filter(None, [split, str(index)])), _Row(dataset, index, column, place)
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if isinstance(value, int) and hasattr(feature := dataset.features.get(column), "int2str"):
            return feature.int2str(value) if value >= 0 else None
        return value if isinstance(value, str | int | float) else None

    def rows() -> Iterator[tuple[int, Sequence[Any]]]:
        for index in range(len(dataset)):
            row = _row(dataset, index, place)
            yield index, [cell(index, column, row.get(column)) for column in columns]

    table = Table(place, keys, rows(), unit="row")
    return utterances_in(table, replace(options, audio_column=keys[audio]), locate, split)


def _row(dataset: Any, index: int, place: str) -> Mapping[str, Any]:
    try:
        return dataset[index]
    except Exception as error:  # The caller's own function may raise anything.
        raise UsageError(
            f"Row {index} of {place} cannot be had through its transform ({first_line(error)}). Correct the transform, "
            "or if audio cannot be decoded, cast its column to Audio(decode=False)."
        ) from error


def _as_mapping(value: Any, place: str) -> Mapping[str, Any]:
    if hasattr(value, "get_all_samples"):  # torchcodec's decoder.
        samples = value.get_all_samples()
        return {"array": samples.data, "sampling_rate": samples.sample_rate}
    if not isinstance(value, Mapping | bytes):
        raise UsageError(
            f"The transform of {place} gives audio as {type(value).__name__}. Give 'array' and 'sampling_rate'."
        )
    return {"bytes": value} if isinstance(value, bytes) else value


@dataclass(frozen=True, slots=True, eq=False)
class _Row:
    dataset: Any
    index: int
    column: str
    place: str

    def __str__(self) -> str:
        return f"{self.place}, row {self.index}"

    def open(self) -> AbstractContextManager[Decoder]:
        return open_value(self._value(), str(self))

    def digest(self) -> str:
        return digest_of_value(self._value())

    def _value(self) -> Mapping[str, Any]:
        return _as_mapping(_row(self.dataset, self.index, self.place)[self.column], self.place)
