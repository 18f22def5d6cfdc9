"""The shards' results as those of one job."""

from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ...data.audio.decoders import AudioError
from ...data.audio.held import Held
from ...data.corpora.remote import REQUESTS_AT_ONCE
from ...data.utterance import Utterance
from ...errors import UsageError, some_of
from ...execution.stepping import Counts
from ...inference.engine.request import Usage
from ...inference.pipelines.sources import Then
from ..sources import Digests, place_of
from .headers import Header, difference, job_of
from .running import FIELDS
from .split import Shard
from .store import BEGUN, FINISHED, Store


class StoredRun:
    """One model's, from all shards. Only a few packs of results are in memory at a time."""

    pipeline = None

    def __init__(self, store: Store, total: int | None = None, at_once: bool = False) -> None:
        """Without a `total` the folder tells it. `at_once` says that the shards ran at the same time."""
        self._store, self.usage, self.clips = store, Usage(), list[Utterance]()
        self._where: list[Any] = []
        """For each clip, its pack and key, or its failure."""
        self.decode: Callable[[Any], Any] = lambda row: row
        self._text_digests, self._digests = list[str | None](), Digests()
        shards = _whole_set(store, total)
        self.header, speeds = self._read(shards)
        for usage in (speed["usage"] for speed in speeds):
            self.usage.add(
                Usage(**usage | {"shapes": set(map(tuple, usage["shapes"])), "counts": Counts(**usage["counts"])})
            )
        seconds = (max if at_once else sum)([0.0, *(speed["seconds"] for speed in speeds)])
        self._pace = seconds / (sum(speed["audio_seconds"] for speed in speeds) or 1)
        self.seconds, self._places = 0.0, dict[int, int]()

    def job_for(self, clips: Sequence[Utterance]) -> Any:
        """The `clips` are the first model's, which all models then share."""
        if [clip.id for clip in clips] != [clip.id for clip in self.clips]:
            raise UsageError(
                f"The shards in {self._store.place} found other clips than the first model's. Run them again."
            )
        self.serve(clips, range(len(clips)))
        text_digests = dict(zip(map(id, clips), self._text_digests, strict=True))
        return job_of(self.header, text_digests=text_digests, digests=self._digests)

    def serve(self, clips: Sequence[Utterance], places: Any) -> None:
        """From now on each of `clips` stands for the one of its own that is in that place."""
        self._places = dict(zip(map(id, clips), places, strict=True))

    def results(self, clips: Sequence[Utterance], then: Then) -> Generator[Any, None, None]:
        for clip in clips:
            if (place := self._places.get(id(clip))) is None:
                yield AudioError(f"{clip.audio} or its output changed while the job ran. Run the command again.")
            elif isinstance(where := self._where[place], list):
                (error := AudioError(where[1])).problem = where[0]  # type: ignore[attr-defined]
                yield error
            else:
                result = self.decode(self._store.get(*where)["result"])
                self.seconds += self._pace * result.duration
                yield then(clip, result)

    def _read(self, shards: Sequence[Shard]) -> tuple[Header, list[Any]]:
        headers, packs = dict[Shard, Header](), dict[str, str]()
        for shard in shards:
            rows = self._store.rows(shard, FINISHED)
            headers[shard] = next(rows)
            for row in rows:
                audio = row["audio"] if "file" in row else Held(row["audio"], digest=row.get("digest") or "")
                self.clips.append(clip := Utterance(audio=audio, **{name: row[name] for name in FIELDS if name in row}))
                self._digests.remember(place_of(clip), row.get("file"), row.get("digest"))
                self._where.append(row.get("failure") or (packs.setdefault(row["pack"], row["pack"]), row["key"]))
                self._text_digests.append(row.get("text_digest"))
        _refuse_misfits(self._store.place, headers)
        return headers[shards[0]], [header["speed"] for header in headers.values() if header["speed"]]


def _whole_set(store: Store, total: int | None) -> list[Shard]:
    found = [shard for shard in store.shards() if total in (None, shard.total)]
    if len(totals := sorted({shard.total for shard in found})) != 1:
        what = (
            f"shards of {some_of(totals)} parts. Move one set away"
            if totals
            else "no shards. Name the --output of a job with --shard"
        )
        raise UsageError(f"{store.place} has {what}.")

    def is_finished(shard: Shard) -> bool:
        if not {BEGUN, FINISHED} <= set(store.names_in(shard)):
            return False
        return next(store.rows(shard, FINISHED)) | {"speed": 0} == next(store.rows(shard, BEGUN)) | {"speed": 0}

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        unfinished = [
            shard.number for shard, ended in zip(found, pool.map(is_finished, found), strict=True) if not ended
        ]
    missing = sorted(set(range(totals[0])) - {shard.number for shard in found})
    faults = [f"{_ranges(some)} {word}" for word, some in (("missing", missing), ("unfinished", unfinished)) if some]
    if faults:
        raise UsageError(
            f"Of the {totals[0]} shards in {store.place}: {'; '.join(faults)}. Run those, and merge again."
        )
    return found


def _refuse_misfits(place: str, headers: dict[Shard, Header]) -> None:
    """Those that differ from most."""
    groups = defaultdict[int, list[Header]](list)
    for header in headers.values():
        groups[next((key for key in groups if not _fault(groups[key][0], header)), len(groups))].append(header)
    usual, faults, reached = max(groups.values(), key=len)[0], defaultdict(list), 0
    for shard, header in headers.items():
        if fault := _fault(usual, header):
            faults[fault].append(shard.number)
    for shard, header in {} if faults else headers.items():
        if header["span"][0] != reached:
            faults["inputs of other sizes than their neighbours saw"] += [shard.number - 1, shard.number]
        reached = header["span"][1]
    if faults:
        listed = "; ".join(f"{_ranges(sorted(set(numbers)))} made with {fault}" for fault, numbers in faults.items())
        raise UsageError(f"Of the {len(headers)} shards in {place}: {listed}. Run those again like the others.")


def _fault(usual: Header, header: Header) -> str | None:
    if header["inputs"] != usual["inputs"]:
        return "other inputs"
    changed = (name for name, value in usual["delivery"].items() if header["delivery"].get(name) != value)
    return difference(usual, header) or next((f"another {name}" for name in changed), None)


def _ranges(numbers: Sequence[int]) -> str:
    """As Slurm's --array takes them: 0-3,7."""
    known = set(numbers)
    pairs = zip((x for x in numbers if x - 1 not in known), (x for x in numbers if x + 1 not in known), strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in pairs)
