"""Shards whose rows hold their audio: a row group of a Parquet file, and a shard of a streamed dataset."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from io import BytesIO
from itertools import count, islice
from pathlib import Path
from typing import Any

from ...errors import UsageError, first_line, import_extra
from ...stores import ObjectError, StoreError, is_url, join, reaching, split
from ..audio.decoders import Decoder
from ..audio.held import Held
from ..audio.in_memory import digest_of_value, open_value
from ..corpora.layouts.common import AudioLocator, ReadOptions
from ..corpora.layouts.rows import PLACING_COLUMNS, audio_column, utterances_in
from ..corpora.remote import Stores
from ..text.tables import Table, column_key, table_of
from ..utterance import Utterance
from .shards import Mark, Shard, Wanted, with_audio

_ROWS_AT_A_TIME = 64


@dataclass(frozen=True, eq=False)
class _Array:
    value: Mapping[str, Any] = field(repr=False)
    name: str

    def __str__(self) -> str:
        return self.name

    def open(self) -> AbstractContextManager[Decoder]:
        return open_value(self.value, self.name)

    def digest(self) -> str:
        return digest_of_value(self.value)


class _TableShard(Shard):
    _first_row = 0

    def __init__(self, place: str, features: Any, options: ReadOptions, stores: Stores, split: str | None) -> None:
        self._place, self._features, self._options, self._stores = place, features or {}, options, stores
        self.split, self._on_disk = split, AudioLocator(Path(place).parent, options.audio_root)

    def _batches(self, first: int) -> Iterator[list[dict[str, Any]]]:
        """Its rows from that one on."""
        raise NotImplementedError

    def read(self, first: int, mark: Mark, wanted: Wanted) -> Iterator[tuple[int, Utterance]]:
        try:
            for rows in self._batches(first):
                pairs = zip(count(first), self._clips(rows, first))
                yield from with_audio([pair for pair in pairs if wanted(pair[1])], self._stores)
                first += len(rows)
        except ObjectError as error:
            yield first, Utterance(self.name, Held(self._place, problem=str(error)))

    def _audio_column(self, columns: Sequence[str]) -> str:
        """Datasets often keep a stale path in a column that a manifest would use for its audio."""
        keys, options = list(map(column_key, columns)), self._options
        is_usual = "audio" in keys and options.audio_column is None
        return columns[keys.index("audio") if is_usual else audio_column(Table(self._place, keys, iter(())), options)]

    def _clips(self, rows: Sequence[dict[str, Any]], first: int) -> list[Utterance]:
        """An empty text fails its clip alone. Only opening a clip could show what times and channels mean."""
        audio, needs, cells = self._audio_column(list(rows[0])), self._options.needs, []
        for number, row in enumerate(rows, self._first_row + first):
            own = {name: self._cell(name, row[name]) for name in row if column_key(name) not in PLACING_COLUMNS}
            cells.append(own | {audio: self._audio(row[audio], number)})
        options = replace(self._options, audio_column=audio, needs=None)
        clips = utterances_in(table_of(self._place, cells), options, self._locate, self.split)
        if needs and all(getattr(clip, needs) is None for clip in clips):  # Which names the columns that there are.
            utterances_in(table_of(self._place, cells), replace(options, needs=needs), self._locate, self.split)
        return clips

    def _cell(self, name: str, value: Any) -> Any:
        if name_of := getattr(self._features.get(name), "int2str", None):
            return None if value is None or value < 0 else name_of(value)
        return None if isinstance(value, list | dict | bytes) else value

    def _audio(self, value: Any, number: int) -> Any:
        value, name = value if isinstance(value, Mapping) else {"path": value}, f"{self._place}, row {number}"
        id = value.get("path") or f"{Path(self._place).stem}-{number}.audio"
        if value.get("bytes") is not None:
            return id, Held(name, [len(value["bytes"])]).fill(BytesIO(value["bytes"]))
        if value.get("array") is not None:
            return id, _Array(value, name)
        return value.get("path") or (id, Held(name, problem=f"{name} has no audio. Complete or delete it."))

    def _locate(self, name: str) -> str:
        is_beside = is_url(self._place) and not (is_url(name) or name.startswith("/") or self._options.audio_root)
        return self._stores.check(join(split(self._place)[0], name) if is_beside else self._on_disk(name), self._place)


class RowGroup(_TableShard):
    count: int
    number: int

    def listed(self) -> list[Utterance]:
        with _parquet(self._place) as file:
            audio = self._audio_column(columns := file.schema_arrow.names)
            rows = file.read_row_group(self.number, [each for each in columns if each != audio]).to_pylist()
        return self._clips([row | {audio: None} for row in rows], 0) if rows else []

    def _batches(self, first: int) -> Iterator[list[dict[str, Any]]]:
        with _parquet(self._place) as file:
            for batch in file.iter_batches(_ROWS_AT_A_TIME, [self.number], use_threads=False):
                if first < len(batch):
                    yield batch.slice(first).to_pylist()
                first = max(first - len(batch), 0)


def row_groups(place: str, options: ReadOptions, stores: Stores, own_split: str | None) -> list[Shard]:
    """A file that cannot be read is one shard, which says so when it is."""
    datasets, found, first = import_extra("datasets", "datasets", f"Reading {place}"), list[Shard](), 0
    try:
        with _parquet(place) as file:
            features = datasets.Features.from_arrow_schema(file.schema_arrow)
            counts = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
    except ObjectError:
        features, counts = None, [0]
    for number, rows in enumerate(counts):
        found.append(group := RowGroup(place, features, options, stores, own_split))
        group.name, group.number, group.count, group._first_row = f"{split(place)[1]}, {number}", number, rows, first
        first += rows
    return found


@contextmanager
def _parquet(place: str) -> Iterator[Any]:
    parquet, arrow = (import_extra(name, "datasets", f"Reading {place}") for name in ("pyarrow.parquet", "pyarrow"))
    with reaching(place) as files, files.open(place, "rb", cache_type="none") as file:
        try:
            yield parquet.ParquetFile(file)
        except (arrow.ArrowException, OSError) as error:
            if type(error) is not OSError and not isinstance(error, arrow.ArrowException):  # The store's own.
                raise
            raise ObjectError(f"{place} is damaged ({first_line(error)}). Save it again.") from None


class DatasetShard(_TableShard):
    dataset: Any

    def _batches(self, first: int) -> Iterator[list[dict[str, Any]]]:
        rows = islice(self.dataset, first, None)
        try:
            while batch := list(islice(rows, _ROWS_AT_A_TIME)):
                yield batch
        except Exception as error:  # `datasets` passes on whatever its stores and the caller's functions raise.
            raise StoreError(f"Cannot read {self.name} ({first_line(error)}). Once it can be, resume.") from error


def dataset_shards(dataset: Any, name: str, options: ReadOptions, stores: Stores, own_split: str | None) -> list[Shard]:
    """Of a `datasets.IterableDataset`. Its audio is read raw."""
    if not hasattr(dataset, "decode"):
        raise UsageError("Streaming a dataset needs datasets 3.4 or later. Upgrade it.")
    dataset, found = dataset.decode(False) if dataset.features else dataset, list[Shard]()
    known = (dataset.info.splits or {}).get(str(dataset.split))
    for number in range(dataset.num_shards):
        place = f"{name}, {own_split}, shard {number}" if own_split else f"{name}, shard {number}"
        found.append(shard := DatasetShard(place, dataset.features, options, stores, own_split))
        shard.name, shard.dataset = place, dataset.shard(dataset.num_shards, number)
        shard.guess = known.num_examples / dataset.num_shards if known and known.num_examples else None
    return found
