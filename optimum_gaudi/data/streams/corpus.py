"""A streamed corpus, whose splits are chosen like any other's. Only what is held out is read in advance."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from ...errors import UsageError, some_of
from ..corpora.corpus import Corpus
from ..corpora.holdout import Holdout
from ..corpora.layouts.common import Part, ReadOptions, role_of
from ..corpora.recognition import Listing
from ..utterance import Utterance
from .lanes import Source
from .opening import shards_of
from .shards import Mark, Shard, Wanted, has_failed
from .spool import Spool
from .survey import Survey

_MOST_HELD_OUT, _SHARDS_SEARCHED = 5000, 32


class StreamedCorpus(Corpus):
    is_streamed = True

    def __init__(self, data: Any, options: ReadOptions, allowed: Sequence[str], workers: int | None) -> None:
        name = os.fspath(data) if isinstance(data, str | os.PathLike) else "the dataset"
        self._shards, self._surveys = defaultdict[str | None, list[Shard]](list), dict[str | None, Survey]()
        for shard in shards_of(data, options, allowed):
            self._shards[shard.split].append(shard)
        if not self._shards:
            raise UsageError(f"{name} has no shard and no clip. Name tar shards, Parquet files or a corpus.")
        self._workers, self._spool, self._kept = workers, Spool(), dict[str | None, list[Utterance]]()
        self._holdout: Holdout | None = None
        parts = (Part(split, partial(self._sample_of, split), [], True) for split in self._shards)
        super().__init__(name, [Listing(part, options) for part in parts], {"streamed": ""})

    def describe(self) -> str:
        shards = [f"{split or 'no split'} {len(own)}" for split, own in self._shards.items()]
        return f"It is streamed. Shards: {some_of(shards, 12)}."

    def whole(self, clips: list[Utterance]) -> list[Utterance]:
        return self._all_of(dict.fromkeys(clip.split for clip in clips))

    def held_out(self, apart_from: Collection[str | None]) -> Iterator[Utterance]:
        names = (name for name in self.splits if role_of(name) in ("test", "validation") and name not in apart_from)
        return iter(self._all_of(names))

    def hold_out(self, clips: list[Utterance], holdout: Holdout) -> list[Utterance]:
        """None of them is trained on. So many are read as a score needs, from the shards that have the most."""
        is_held = self._of_splits({clip.split for clip in clips}, holdout)
        homes = Counter(self._survey_of(clip).homes[id(clip)] for clip in clips if holdout(clip))
        found = self._read((shard for shard, _ in homes.most_common(_SHARDS_SEARCHED)), is_held)
        self._holdout = holdout
        return list(islice(found, _MOST_HELD_OUT))

    def source(self, name: str, clips: Sequence[Utterance], seconds: float) -> Source:
        """The stream that the selected `clips` are a sample of. So many `seconds` of that are fit to train on."""
        splits, holdout = {clip.split for clip in clips}, self._holdout
        surveys = list(dict.fromkeys(map(self._survey_of, clips)))
        wanted = self._of_splits(splits, lambda clip: not (holdout and holdout(clip)))
        shards = [shard for survey in surveys for shard in survey.shards]
        sampled = self.sampled(clips)
        is_known = all(shard.guess is not None for shard in shards)
        count = sum(self._survey_of(clip).share_of(clip) for clip in sampled) if is_known else None
        return Source(name, shards, wanted, count, seconds / len(sampled), all(each.is_whole for each in surveys))

    def sampled(self, clips: Sequence[Utterance]) -> list[Utterance]:
        drawn = {id(clip) for survey in self._surveys.values() for clip in survey.sample}
        return [clip for clip in clips if id(clip) in drawn]

    def with_lengths(self, clips: Sequence[Utterance]) -> list[Utterance]:
        """Of the selected `clips`, those whose durations are their own."""
        return list(clips) if all(each.has_durations for each in self._surveys.values()) else self.sampled(clips)

    def _sample_of(self, split: str | None, _: ReadOptions) -> list[Utterance]:
        if split not in self._surveys:
            self._surveys[split] = Survey(self._shards[split], self._workers)
        return self._surveys[split].clips

    def _survey_of(self, clip: Utterance) -> Survey:
        return next(survey for survey in self._surveys.values() if id(clip) in survey.homes)

    def _of_splits(self, splits: Collection[str | None], is_taken: Wanted = bool) -> Wanted:
        return lambda clip: (clip.split or self._name_of_the_rest) in splits and is_taken(clip)

    def _all_of(self, splits: Iterable[str | None]) -> list[Utterance]:
        found = []
        for split in splits:
            if split not in self._kept:
                unnamed = self._surveys[None].clips if None in self._surveys else []
                is_among_them = split in {clip.split or self._name_of_the_rest for clip in unnamed}
                shards = [*self._shards.get(split or "", ()), *self._shards.get(None, []) * is_among_them]
                self._kept[split] = list(self._read(shards, self._of_splits([split])))
                for clip in self._kept[split]:
                    clip.split = split
            found += self._kept[split]
        return found

    def _read(self, shards: Iterable[Shard], wanted: Wanted) -> Iterator[Utterance]:
        for shard in shards:
            is_own = shard.judging(wanted)
            for _, clip in shard.read(0, Mark(), is_own):
                if is_own(clip) or (has_failed(clip) and shard.split):
                    yield self._spool.keep(clip)
