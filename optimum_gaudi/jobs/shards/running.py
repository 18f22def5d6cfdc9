"""One shard: a whole job that can be resumed, and reads only its own audio."""

import json
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from ... import stores
from ...data.audio.decoders import AudioError
from ...data.audio.held import Held
from ...data.corpora.archives.finding import Archive
from ...data.corpora.inputs import EACH, Inputs, Unit, each_channel, needs_streaming
from ...data.corpora.layouts.own_outputs import digest_of
from ...data.corpora.screening import Finding, unreadable
from ...data.corpora.streaming import streamed
from ...data.utterance import Utterance
from ...errors import UsageError
from ...log import logger
from ..driver import ModelRun, lacking
from ..sources import Digests, version_of
from ..work import Work
from .headers import difference, header_of, identity_of
from .split import Shard, Split
from .store import BEGUN, FINISHED, Packer, Store

FIELDS = ("id", "text", "split", "offset", "stated_duration", "channel", "label", "speaker", "language", "recording")
"""Of a clip, those that a merge needs."""
Row = dict[str, Any]
_DEATHS_TO_BLAME = 2


@dataclass
class Plan:
    """What all shards of one job have alike. A process that runs several makes it once."""

    work: Work
    inputs: Inputs
    split: Split
    overwrite: bool
    kept: Sequence[Mapping[str, Any]] = field(default_factory=list)
    """For each model, the options that the output's journal makes it go on with."""
    clips: Sequence[Utterance] = ()
    """All of the job's, where the split has only those that its output lacks."""


class _Encoded(NamedTuple):
    json: str
    digest: str | None
    duration: float
    warnings: Sequence[str]


class ShardRun:
    def __init__(self, plan: Plan, model: int, shard: Shard, place: str, is_users: bool = False) -> None:
        """Unless the folder `is_users` own, it may hold results of another number of shards, which then count too."""
        self._plan, self._job, self._shard, self._store = plan, plan.work.jobs[model], shard, Store(place, model)
        self._kept, self._span = plan.kept[model] if plan.kept else {}, plan.split.span(shard)
        others = [each for each in self._store.shards() if each.total != shard.total]
        if others and is_users:
            raise UsageError(
                f"{place} has shards of {others[0].total}, not {shard.total}. Keep that number, or write elsewhere."
            )
        before = next(self._store.rows(shard, BEGUN)) if BEGUN in self._store.names_in(shard) else {}
        self._header = header_of(plan.work, model, self._kept, before)
        self._header |= {
            "inputs": plan.split.digest,
            "span": [self._span.start, self._span.stop, len(plan.split.units)],
        }
        if plan.overwrite and is_users:
            stores.remove(stores.join(self._store.place, str(shard)))
        elif not plan.overwrite and before and (changed := difference(self._header, before)):
            raise UsageError(f"The results in {place} were made with {changed}. Write elsewhere, or add --overwrite.")
        self._store.write(shard, BEGUN, [json.dumps(self._header)])
        self._index, self.identity = (
            self._store.index([*others, shard]),
            json.dumps(identity_of(self._header), sort_keys=True),
        )
        self._rows, self._pending = list[Row](), deque[Any]()
        """All its clips, and in order: those that the model has, and the archives that end after them."""
        self.failures, self.written, self.warnings = list[Finding](), 0, list[str]()
        self._audio_seconds, self._errors = 0.0, list[UsageError]()

    def run(self, load: Callable[[Mapping[str, Any]], Any], careful: str | None = None) -> None:
        """If it is to be `careful`, that names the attempts which count: a clip in which they died is given up."""
        speed: Row = {}
        with Packer(self._store, self._shard, self._index) as self._packer, closing(self._due()) as due:
            if (first := next(due, None)) is not None:
                if (pipeline := load(self._kept)).measure is not None:
                    raise UsageError("Measuring for FP8 takes one process, and audio on its disk. Use calibrate.")
                run, then = ModelRun(pipeline), partial(self._encoded, pipeline, Digests())
                clips: Iterable[Utterance] = chain([first], due)
                if careful:
                    self._one_by_one(run, then, clips, careful)
                else:
                    self._take(run.results(clips if self._is_streamed else list(clips), then))
                usage = run.usage
                speed = vars(usage) | {"shapes": sorted(usage.shapes), "counts": vars(usage.counts), "started": 0}
                speed = {"usage": speed, "seconds": run.seconds, "audio_seconds": self._audio_seconds}
            self._note_archives()
        if self._errors:
            raise self._errors[0]
        rows = (row | ({"pack": self._index[row["key"]]} if "failure" not in row else {}) for row in self._rows)
        self._store.write(self._shard, FINISHED, map(json.dumps, chain([self._header | {"speed": speed}], rows)))

    @property
    def clips(self) -> int:
        return len(self._rows)

    @cached_property
    def _units(self) -> Sequence[Unit]:
        return self._plan.split.units[self._span.start : self._span.stop]

    @cached_property
    def _is_streamed(self) -> bool:
        return any(map(needs_streaming, self._units))

    def _due(self) -> Any:
        """The clips that have no result. If a store fails, those that have been read still get theirs."""
        settings, first, done = self._job.settings, 0, dict(self._index)
        pairs: Any = ((unit, unit) for unit in self._units)
        if self._is_streamed:
            pairs = streamed(self._plan.inputs, self._units, lambda unit: self._key_of(unit) not in done)
        else:
            needed: Any = [unit for unit in self._units if self._key_of(unit) not in self._index]
            unread = {id(each.clip): each for each in unreadable(needed, self._job.run.workers)}
        try:
            with closing(pairs):
                for unit, whole in pairs:
                    if whole is None:
                        if (key := self._key_of(unit)) in done:
                            self._rows += self._store.get(self._index[key], key)
                        elif not (settings and settings.diarization):  # Whose turns may change.
                            self._pending.append((key, self._rows[first:]))
                    elif not self._is_streamed and id(whole) in unread:
                        self._fail(self._row(whole), unread[id(whole)])
                    else:
                        is_divided = settings and settings.values.get("channel") == EACH
                        yield from filter(self._is_due, each_channel([whole]) if is_divided else [whole])
                    first = first if whole is not None and isinstance(unit, Archive) else len(self._rows)
        except stores.StoreError as error:
            self._errors.append(error)

    def _is_due(self, clip: Utterance) -> bool:
        row, audio = self._row(clip), clip.audio
        if isinstance(audio, Held) and not audio.version:
            self._fail(row, Finding(clip, "unreadable", audio.problem))
        elif finding := lacking(clip, self._job.needs):
            self._fail(row, finding)
        elif row["key"] in self._index:
            row["digest"] = self._store.get(self._index[row["key"]], row["key"])["digest"]
        else:
            self._pending.append((clip, row))
            return True
        return False

    def _row(self, clip: Utterance) -> Row:
        row = {name: value for name in FIELDS if (value := getattr(clip, name)) is not None}
        row |= {"audio": str(clip.audio), "key": self._key_of(clip)}
        row |= {"file": version_of(clip.audio)} if isinstance(clip.audio, str) else {}
        row |= (
            {"text_digest": digest} if self._job.settings and (digest := self._job.settings.text_digest(clip)) else {}
        )
        self._rows.append(row)
        return row

    def _key_of(self, unit: Unit) -> str:
        """A result that has it is that of this very audio, text and settings."""
        parts: Any
        if isinstance(unit, Archive):
            parts = unit.place, unit.version
        else:
            audio, text = unit.audio, self._job.settings and self._job.settings.text_digest(unit)
            version = version_of(audio) if isinstance(audio, str) else getattr(audio, "version", None) or audio.digest()
            parts = str(audio), version, text, unit.id, unit.offset, unit.stated_duration, unit.channel, unit.language
        return digest_of(ascii((self.identity, parts)).encode())

    def _encoded(self, pipeline: Any, digests: Digests, clip: Utterance, result: Any) -> _Encoded:
        """On a host worker."""
        value = {"digest": digests.of(clip.audio), "result": self._plan.work.encoded(pipeline, clip, result)}
        return _Encoded(json.dumps(value), value["digest"], result.duration, result.warnings)

    def _take(self, results: Iterator[Any]) -> None:
        total = None if self._is_streamed else len(self._pending)
        is_quiet = total == 1 or not logger.isEnabledFor(logging.INFO)
        with closing(results):  # type: ignore[type-var]
            for result in tqdm(results, total=total, unit="clip", leave=False, disable=is_quiet or None):
                self._note_archives()
                clip, row = self._pending.popleft()
                if isinstance(result, AudioError):
                    self._fail(row, Finding(clip, "unreadable", str(result)))
                    continue
                self._packer.put(row["key"], result.json)
                row["digest"], self.written = result.digest, self.written + 1
                self._audio_seconds += result.duration
                self.warnings += result.warnings

    def _one_by_one(self, run: ModelRun, then: Any, clips: Iterable[Utterance], attempts: str) -> None:
        """Each is noted before it is begun."""
        for clip in clips:
            key = self._key_of(clip)
            marks = [digest_of(f"{attempts}{number}{key}".encode()) for number in range(_DEATHS_TO_BLAME)]
            if free := next((mark for mark in marks if mark not in self._index), None):
                self._packer.put(free, "[]")
                self._packer.flush()
                self._take(run.results([clip], then))
            else:
                self._note_archives()
                detail = f"{clip.audio} killed its Dask worker each time. Run it by itself to see why, or leave it out."
                self._fail(self._pending.popleft()[1], Finding(clip, "unreadable", detail))

    def _note_archives(self) -> None:
        """One whose clips all have results is not read again."""
        while self._pending and isinstance(self._pending[0][0], str):
            key, rows = self._pending.popleft()
            if not any("failure" in row for row in rows):
                self._packer.put(key, json.dumps(rows))

    def _fail(self, row: Row, finding: Finding) -> None:
        row["failure"] = [finding.problem, finding.detail]
        self.failures.append(Finding(Utterance(row["id"], row["audio"], split=row.get("split")), *row["failure"]))
