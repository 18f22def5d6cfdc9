"""What a streamed corpus is like: from one pass over its manifests, and else from a sample. Memory stays bounded."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from copy import copy
from itertools import islice
from random import Random

from ...stores import ObjectError
from ..audio.held import Held
from ..corpora.screening import misstated, unreadable, without
from ..utterance import Utterance
from .shards import Mark, Shard

SAMPLED = 4000
# Two shards are read far into, in case they are sorted by length.
_DEEP_SHARDS, _DEEP, _SHALLOW, _AT_A_TIME = 2, 1000, 100, 250
_CHECKED_DURATIONS, _BINS_PER_SECOND = 16, 2


class Survey:
    """The sample is the same in every run. Its clips know their durations, and hold no audio."""

    def __init__(self, shards: Sequence[Shard], workers: int | None) -> None:
        self.shards, self._workers, self._random = shards, workers, Random(0)
        self.sample = list[Utterance]()
        self.extremes = dict[object, Utterance]()
        """From the manifests: for each length the clip with the most text, and a clip for each letter and class."""
        self.homes = dict[int, Shard]()
        """By the `id()` of each of those."""
        self._listed, self._sampled, self.has_durations = Counter[str | None](), Counter[str | None](), True
        self._bytes = 0
        order = self._random.sample(shards, len(shards))
        self._read_manifests()
        if self.has_durations and self.sample and self._durations_hold(order):
            for clip in self.clips:
                clip.trust_stated_duration()
                clip.audio = Held(str(clip.audio), [0])
        else:
            self._read_audio(order)
        self.homes = {id(clip): self.homes[id(clip)] for clip in self.clips}
        self._guess_counts()

    @property
    def clips(self) -> list[Utterance]:
        return list({id(clip): clip for clip in [*self.sample, *self.extremes.values()]}.values())

    @property
    def is_whole(self) -> bool:
        """Whether the sample has every clip."""
        return all(shard.count is not None for shard in self.shards) and self.count <= len(self.sample)

    @property
    def count(self) -> float:
        """Of all clips, as far as that can be told."""
        return sum(shard.guess or 0 for shard in self.shards)

    def share_of(self, clip: Utterance) -> float:
        """How many clips a sampled one stands for."""
        if self.has_durations:
            return self._listed[clip.split] / self._sampled[clip.split]
        return max(self.count / len(self.sample), 1)

    def _read_manifests(self) -> None:
        """Each split has a reservoir of its own, so that a small one is not missed."""
        reservoirs, letters = (
            defaultdict[str | None, list[tuple[Utterance, Shard]]](list),
            defaultdict[str | None, set[object]](set),
        )
        extremes = dict[object, tuple[Utterance, Shard]]()
        for shard in self.shards:
            clips: list[Utterance] | None = []
            with suppress(ObjectError):  # It is reported when its turn comes.
                clips = shard.listed()
            self.has_durations &= clips is not None and all(clip.stated_duration is not None for clip in clips)
            shard.count = shard.count if clips is None else len(clips)
            for clip in clips or ():
                split = clip.split = shard.split or clip.split
                self._listed[split] += 1
                if len(kept := reservoirs[split]) < SAMPLED:
                    kept.append((clip, shard))
                elif (place := int(self._random.random() * self._listed[split])) < SAMPLED:
                    kept[place] = clip, shard
                text, key = clip.text or "", (split, int((clip.stated_duration or 0) * _BINS_PER_SECOND))
                if key not in extremes or len(text) > len(extremes[key][0].text or ""):
                    extremes[key] = clip, shard
                if not letters[split].issuperset(marks := (*text, (clip.label, clip.language))):
                    letters[split].update(marks)
                    extremes[id(clip)] = clip, shard
        pairs = [pair for kept in reservoirs.values() for pair in kept]
        self.sample = [self._adopted(*pair) for pair in pairs]
        own = {id(clip): adopted for (clip, _), adopted in zip(pairs, self.sample, strict=True)}
        self.extremes = {key: own.get(id(pair[0])) or self._adopted(*pair) for key, pair in extremes.items()}
        self._sampled.update(clip.split for clip in self.sample)

    def _adopted(self, clip: Utterance, shard: Shard) -> Utterance:
        """A copy, as a shard may give the same clip again."""
        clip = copy(clip)
        clip.split = shard.split or clip.split
        self.homes[id(clip)] = shard
        return clip

    def _durations_hold(self, order: Iterable[Shard]) -> bool:
        """A manifest may have them in another unit."""
        with closing(each for shard in islice(order, _DEEP_SHARDS) for each in self._clips_of(shard)) as coming:
            clips = list(islice(coming, _CHECKED_DURATIONS))
        clips = without(clips, unreadable(clips, 0))
        return bool(clips) and 2 * len(list(misstated(clips))) <= len(clips)

    def _read_audio(self, order: Sequence[Shard]) -> None:
        self.has_durations, self.sample = False, []
        for number, shard in enumerate(order):
            if (left := SAMPLED - len(self.sample)) <= 0:
                break
            most = min(max(_DEEP if number < _DEEP_SHARDS else _SHALLOW, -(-left // (len(order) - number))), left)
            with closing(self._clips_of(shard)) as coming:  # type: ignore[type-var]
                wanted, first, offset, size = islice(coming, most), len(self.sample), 0, 0
                while some := list(islice(wanted, _AT_A_TIME)):
                    problems = {id(each.clip): each.detail for each in unreadable(some, self._workers)}
                    offset = max(offset, *(getattr(clip.audio, "offset", 0) for clip in some))
                    size += sum(getattr(audio, "size", 0) for audio in {clip.audio for clip in some})
                    for clip in some:
                        is_bad = id(clip) in problems
                        clip.audio = Held(str(clip.audio), None if is_bad else [0], problem=problems.get(id(clip)))
                    self.sample += some
                if (following := next(coming, None)) is None:
                    shard.count, self._bytes = len(self.sample) - first, self._bytes + shard.size
                else:
                    self._bytes += getattr(following.audio, "offset", 0) or offset or size
        # These count for the vocabulary. Their lengths are not known, so they pass for the longest clip.
        longest = max((clip.learned.duration or 0 for clip in self.sample), default=0)
        if all(shard.count is not None for shard in order) and sum(x.count or 0 for x in order) <= len(self.sample):
            self.extremes = {}
        for clip in self.extremes.values():
            clip.audio, clip.stated_duration, clip.learned = Held(str(clip.audio), [0]), None, (longest, None, False)  # type: ignore[assignment]

    def _clips_of(self, shard: Shard) -> Iterator[Utterance]:
        return (self._adopted(clip, shard) for _, clip in shard.read(0, Mark(), bool))

    def _guess_counts(self) -> None:
        counted = [shard.count for shard in self.shards if shard.count is not None]
        for shard in self.shards:
            if shard.count is not None:
                shard.guess = shard.count
            elif shard.size and self._bytes:
                shard.guess = shard.size * len(self.sample) / self._bytes
            elif shard.guess is None and counted and not shard.size:
                shard.guess = sum(counted) / len(counted)
