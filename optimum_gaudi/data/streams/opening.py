"""Which corpora are streamed, and their shards."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, takewhile
from typing import Any

from ...errors import UsageError, first_line, import_extra
from ...stores import checked, is_url, join, objects_under, split
from ..corpora.archives.finding import Archive, expanded, names_archives
from ..corpora.inputs import Inputs
from ..corpora.layouts.common import SPLIT_NAME, ReadOptions
from ..corpora.member_lists import first_row, names_members, parts_of
from ..corpora.remote import REQUESTS_AT_ONCE, Stores
from .shards import ListShard, Shard, TarShard
from .tables import dataset_shards, row_groups


def must_be_streamed(data: Any) -> bool:
    """Tar shards, a store, and datasets that have no length."""
    if not isinstance(data, str | os.PathLike):
        return any(hasattr(each, "num_shards") for each in _splits_of(data).values())
    names = expanded(name := checked(data))
    if names != [name] or is_url(name) or names_archives(name) or names_members(name):
        return True
    return any(map(is_url, (row.get("audio_filepath") for row in [first_row(name)] if row)))


def shards_of(data: Any, options: ReadOptions, allowed: Sequence[str]) -> list[Shard]:
    stores = Stores(allowed)
    if not isinstance(data, str | os.PathLike):
        return list(_of_dataset(data, "the dataset", options, stores))
    if not os.path.exists(name := checked(data)) and re.fullmatch(r"\w[\w-]*/\w[\w-]*|\w[\w-]*", name):
        return list(_of_dataset(_from_the_hub(name, options), name, options, stores))
    names = expanded(name)
    root = name if names == [name] and not os.path.splitext(name)[1] else _common_folder(names)
    if files := _parquet_files(names):
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return [*chain(*pool.map(lambda file: row_groups(file, options, stores, _split_of(file, root)), files))]
    if all(map(first_row, names)):
        return [
            TarShard(part, options, None)
            if isinstance(part, Archive)
            else ListShard.of_block(part, options, stores, None)
            for each in names
            for part in parts_of(each, options, stores)
        ]
    inputs = Inputs(names, lambda _: None, options, allowed)
    tars = (TarShard(x, options, _split_of(x.place, root)) for x in inputs.units if isinstance(x, Archive))
    return [*tars, *ListShard.dividing(inputs.clips, inputs.stores)]


def _splits_of(data: Any) -> Mapping[Any, Any]:
    return data if isinstance(data, Mapping) else {None: data}


def _of_dataset(data: Any, name: str, options: ReadOptions, stores: Stores) -> Iterator[Shard]:
    if not must_be_streamed(data):
        yield from ListShard.dividing(Inputs(data, lambda _: None, options).clips, stores)
        return
    for own, dataset in _splits_of(data).items():
        yield from dataset_shards(dataset, name, options, stores, own and str(own))


def _from_the_hub(name: str, options: ReadOptions) -> Any:
    datasets = import_extra("datasets", "datasets", f"{name} is no local path, and looking for it on the Hub")
    try:
        return datasets.load_dataset(name, options.hub_config, token=options.token, streaming=True)
    except Exception as error:  # The Hub client and `datasets` share no error type.
        raise UsageError(
            f"The corpus {name} does not exist here, and the Hub did not supply it ({first_line(error)}). "
            "Check the path, or the name and --dataset_config_name."
        ) from error


def _parquet_files(names: Sequence[str]) -> list[str]:
    def is_parquet(name: str) -> bool:
        return name.lower().endswith(".parquet") and not re.search(r"(^|/)\.", split(name)[1])

    if all(map(is_parquet, names)):
        return list(names)
    folders = (name for name in names if os.path.isdir(name) or (is_url(name) and not os.path.splitext(name)[1]))
    return [join(folder, name) for folder in folders for name in objects_under(folder, 3) if is_parquet(name)]


def _common_folder(names: Sequence[str]) -> str:
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    return "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))


def _split_of(place: str, root: str) -> str | None:
    """By the file's name, as in dev-clean-000.tar, else by a folder between it and the `root`."""
    *folders, file = place.removeprefix(root).split("/")
    stem = re.sub(r"[-_.]?\d+(-of-\d+.*)?$", "", re.sub(r"(?i)\.(parquet|tgz|tar(\.\w+)?)$", "", file))
    names = [stem, *reversed(folders), re.split(r"[-_.]", stem)[-1]]
    return next(filter(SPLIT_NAME.fullmatch, names), None)
