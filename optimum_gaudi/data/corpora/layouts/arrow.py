"""Parquet, `save_to_disk`, the Hub and `datasets` objects. Audio cells are read raw, so torchcodec is never needed."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ....errors import UsageError, first_line, import_extra
from ...audio.decoders import Decoder
from ...audio.in_memory import digest_of_value, open_value
from ...text.tables import Table, column_key
from ...utterance import Utterance
from .common import SPLIT_NAME, AudioLocator, Omission, Part, ReadOptions
from .rows import AUDIO_COLUMNS, audio_column, utterances_in
from .transformed import transformed_utterances
from .tree import Tree


def read_dataset(data: Any, name: str = "the dataset", folder: Path = Path(), files: Sequence[Path] = ()) -> list[Part]:
    """A `Dataset`, or a mapping from splits to them."""
    splits = data if isinstance(data, Mapping) else {None: data}
    for dataset in splits.values():
        if not hasattr(dataset, "with_format") or not hasattr(dataset, "__len__"):
            raise UsageError(f"A {type(dataset).__name__} is no corpus. Give a path, a Hub name or a datasets.Dataset.")
    return [
        Part(split and str(split), partial(_utterances, dataset, split and str(split), name, folder), files, True)
        for split, dataset in splits.items()
    ]


def read_hub_dataset(name: str, options: ReadOptions) -> list[Part]:
    datasets = import_extra("datasets", "datasets", f"{name} is no local path, and looking for it on the Hub")
    try:
        data = datasets.load_dataset(name, options.hub_config, token=options.token, cache_dir=options.cache_dir)
    except Exception as error:  # The Hub client and `datasets` share no error type.
        raise UsageError(
            f"The corpus {name} does not exist here, and the Hub did not supply it ({first_line(error)}). "
            "Check the path, or the name and --dataset_config_name."
        ) from error
    return read_dataset(data, name)


def read_saved_dataset(tree: Tree, options: ReadOptions) -> list[Part]:
    root, marks = tree.root, tree.named("dataset_dict.json", 1) + tree.named("dataset_info.json", 1)
    if not marks:
        return []
    datasets = import_extra("datasets", "datasets", f"Reading {root}")
    with _explained(root):
        return read_dataset(datasets.load_from_disk(str(root)), str(root), root, marks[:1])


def read_parquet_folder(tree: Tree, options: ReadOptions) -> list[Part]:
    """Shards named after their split, or in a folder that is."""
    splits: dict[str | None, list[Path]] = defaultdict(list)
    root, found = tree.root, tree.named("*.parquet", 3)
    found = [path for path in found if not tree.has_audio or _may_list_audio(path, options)]
    depth = min((len(path.parts) for path in found), default=0)
    for path in found:
        if len(path.parts) > depth:
            options.leave_out(Omission("file", str(path), "that may be manifests, and are read if named"))
            continue
        names = (re.sub(r"-\d+-of-\d+.*", "", path.stem), *path.relative_to(root).parts[-2:-1])
        splits[next(filter(SPLIT_NAME.fullmatch, names), None)].append(path)
    return [Part(split, partial(read_parquet, files, split), files, True) for split, files in splits.items()]


def _may_list_audio(path: Path, options: ReadOptions) -> bool:
    with _explained(path):
        columns = import_extra("pyarrow.parquet", "datasets", f"Reading {path}").read_schema(path).names
    return not set(map(column_key, columns)).isdisjoint(
        map(column_key, [*AUDIO_COLUMNS, options.audio_column or "audio"])
    )


def read_parquet(files: Sequence[Path], split: str | None, options: ReadOptions) -> list[Utterance]:
    """`datasets` copies the files into its cache as Arrow, where one clip can be read without its neighbours."""
    datasets = import_extra("datasets", "datasets", f"Reading {files[0]}")
    with _explained(files[0]):
        dataset = datasets.Dataset.from_parquet([str(file) for file in files], cache_dir=options.cache_dir)
    return _utterances(dataset, split, str(files[0]), files[0].parent, options)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # pyarrow and `datasets` share no error type.
        raise UsageError(f"Cannot read {path} ({first_line(error.__cause__ or error)}). Save it again.") from error


def _utterances(dataset: Any, split: str | None, name: str, folder: Path, options: ReadOptions) -> list[Utterance]:
    if dataset.format["type"] == "custom":
        return transformed_utterances(dataset, split, name, AudioLocator(folder, options.audio_root), options)
    raw, locate = dataset.with_format("arrow"), AudioLocator(folder, options.audio_root)
    keys = [column_key(column) for column in raw.column_names]
    # Datasets often keep a stale path in a column that a manifest would use for its audio.
    audio = keys.index("audio") if "audio" in keys and options.audio_column is None else None
    audio = audio_column(Table(name, keys, iter(())), options) if audio is None else audio
    cells, place = raw.select_columns(raw.column_names[audio]), f"{name}, {split}" if split else name

    def column(batch: Any, index: int, first: int) -> list[Any]:
        name = raw.column_names[index]
        values, feature = batch.column(name).combine_chunks(), dataset.features[name]
        if index == audio and hasattr(values, "field"):
            fields = {field.name for field in values.type}
            paths = values.field("path").to_pylist() if "path" in fields else [None] * len(values)
            inner = next((values.field(name) for name in ("bytes", "array") if name in fields), None)
            stored = [False] * len(values) if inner is None else inner.is_valid().to_pylist()
            return [
                (path or "-".join(filter(None, [split, str(row)])), _Cell(cells, row, place)) if inside else path
                for row, (path, inside) in enumerate(zip(paths, stored, strict=True), first)
            ]
        if hasattr(feature, "int2str"):
            return [None if value is None or value < 0 else feature.int2str(value) for value in values.to_pylist()]
        is_scalar = values.type.num_fields == 0 and "binary" not in str(values.type)
        return values.to_pylist() if is_scalar else [None] * len(values)

    def rows() -> Iterator[tuple[int, Sequence[Any]]]:
        for first in range(0, len(raw), 256):
            batch = raw[first : first + 256]
            yield from enumerate(zip(*(column(batch, index, first) for index in range(len(keys))), strict=True), first)

    named = replace(options, audio_column=keys[audio])
    return utterances_in(Table(place, keys, rows(), unit="row"), named, locate, split)


@dataclass(frozen=True, slots=True, eq=False)
class _Cell:
    cells: Any
    row: int
    place: str

    def __str__(self) -> str:
        return f"{self.place}, row {self.row}"

    def open(self) -> AbstractContextManager[Decoder]:
        return open_value(self._value(), str(self))

    def digest(self) -> str:
        return digest_of_value(self._value())

    def _value(self) -> Any:
        return self.cells[self.row].column(0)[0].as_py()
