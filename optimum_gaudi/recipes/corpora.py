"""The corpora that a run's flags name."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ..data.corpora.corpus import Corpus, ReadOptions
from ..data.corpora.names import Names
from ..data.streams.corpus import StreamedCorpus
from ..data.streams.opening import must_be_streamed
from ..errors import UsageError
from ..stores import is_url
from .arguments import CorpusArguments

_NO_NAMES = re.compile(r"metadata|(tarred_audio_)?manifest|(train|all)?", re.IGNORECASE)


def open_corpora(data: CorpusArguments, options: ReadOptions) -> dict[str, Corpus]:
    """Each under a short name, for the log and the metrics."""
    places = [each if is_url(each) else os.path.realpath(each) for each in data.sources if _is_path(each)]
    for twice in (place for index, place in enumerate(places) if place in places[:index]):
        raise UsageError(f"--dataset_name has {twice} twice. Name it once, and weigh it with --dataset_weights.")
    names = map(Names().new, _names_of(data.sources))
    return {name: _opened(each, data, options) for name, each in zip(names, data.sources, strict=True)}


def _opened(source: Any, data: CorpusArguments, options: ReadOptions) -> Corpus:
    if isinstance(source, Corpus):
        return source
    if not (data.streaming or must_be_streamed(source)):
        return Corpus.open(source, options)
    if data.streaming is False:
        raise UsageError(f"{_parts_of(source)[0]} can only be streamed. Drop --streaming False.")
    if data.max_train_samples is not None:
        raise UsageError("A stream has no first clips. Drop --max_train_samples, and set --max_steps.")
    return StreamedCorpus(source, options, data.allowed_stores or (), data.preprocessing_num_workers)


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _names_of(sources: Sequence[Any]) -> Iterator[str]:
    """For each, the last part of its path that says something, and that is not also another's."""
    parts = list(map(_parts_of, sources))
    for own in parts:
        rivals = [other for other in parts if other is not own]
        apart = (name for level, name in enumerate(own) if all(other[level : level + 1] != [name] for other in rivals))
        yield next(apart, own[0])


def _parts_of(source: Any) -> list[str]:
    """From the last to the first, without endings and patterns."""
    path = (source if is_url(source) else os.path.abspath(source)) if _is_path(source) else ""
    parts = (re.sub(r"[-_.]*([{*?\[].*|_OP_.*|\.\w+(\.gz)?)$", "", part) for part in re.split(r"[/\\]", path))
    return [re.sub(r"[^\w-]+", "_", part) for part in parts if not _NO_NAMES.fullmatch(part)][::-1] or ["dataset"]
