"""`filter`: the clips whose text a model confirms, as a manifest for training."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..data.corpora.corpus import ReadOptions
from ..data.corpora.inputs import Inputs
from ..data.corpora.screening import Finding
from ..data.text.scoring import NORMALIZATIONS, Normalization, Score
from ..data.utterance import Utterance
from ..errors import UsageError
from ..files import encoded
from ..inference.loading import Model
from ..inference.options import refuse_unknown
from ..stores import is_url
from .commands import model_of
from .destinations import locked
from .driver import Job, Run, drive
from .english import english_normalizer
from .formats import as_line
from .journal import Journal
from .outputs import Collected
from .shards.spreading import Place, Spread
from .work import Work

_FORMAT, _THRESHOLDS = 1, (0.0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)
_KEPT_FIELDS = ("split", "speaker", "language", "recording", "label")
Row = dict[str, Any]


def filter_clips(
    name: str,
    data: Any,
    output: Place,
    max_cer: float,
    normalization: str | None = None,
    split: str | None = None,
    allowed_stores: Sequence[str] | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """The threshold is no part of the job, so a rerun with another one runs no model."""
    if (normalization := normalization or "standard") not in NORMALIZATIONS:
        raise UsageError(f"Unknown normalization {normalization!r}. Choose {' or '.join(NORMALIZATIONS)}.")
    spread, options, model = Spread.of(flags), ReadOptions.of_flags(flags, "text"), model_of(name, flags)
    refuse_unknown(flags, "filter")
    job = Job.of(model, model.recognizer_kind, Model.recognizer, "text", job="filter", channel=options.channel)
    delivery = {"command": "filter", "max_cer": max_cer, "normalization": normalization}
    delivery["folder"] = _folder_of(data)
    reading = {"inputs": data, "split": split, "options": options, "allowed_stores": allowed_stores or ()}
    return spread.run(Filtering([job], delivery, reading), output)


class Filtering(Work):
    def inputs(self) -> Inputs:
        data, split, options, allowed = self.reading.values()
        inputs = Inputs(data, lambda _: split, options, allowed)
        inputs.split = split
        for clip in (clip for clip in inputs.clips if not isinstance(clip.audio, str)):
            raise UsageError(f"{clip.audio} holds its audio inside, where no manifest can name it. Export it as files.")
        return inputs

    def check_for_shards(self, folder: Path) -> None:
        if not 0 <= (limit := self.delivery["max_cer"]) <= 1:
            raise UsageError(f"--max_cer is {limit:g}. Give a share from 0 to 1, such as 0.1 for 10%.")

    def check(self, path: Path | None, is_many: bool = False) -> None:
        self.check_for_shards(Path())
        if path is None or path.suffix.lower() != ".jsonl" or path.is_dir():
            raise UsageError(f"--output is {path or 'missing'}. Name a manifest that ends in .jsonl.")

    def outputs(self, stack: ExitStack, clips: Sequence[Utterance], path: Path | None, overwrite: bool) -> list[Any]:
        assert path and self.jobs[0].settings
        file = stack.enter_context(locked(path.parent, path.name, path))
        self._journal = Journal(file, self.jobs[0].settings, clips, overwrite)
        for each in (path, _rejected(path)):
            self._journal.claim(each)
        return [Collected(clips, self._journal, path, self._summary)]

    def deliver(
        self, clips: Sequence[Utterance], path: Path | None, overwrite: bool, stored: Sequence[Run] | None = None
    ) -> dict[str, Any]:
        assert path
        name, limit = self.delivery["normalization"], self.delivery["max_cer"]
        normalize = english_normalizer([self.jobs[0].model_name]) if name == "english" else name
        with ExitStack() as stack:
            (output,) = self.outputs(stack, clips, path, overwrite)
            outcome = drive(self.jobs[0], output, stored[0] if stored else None)
            rows = [
                self._row(clip, output.names[id(clip)], output.results[id(clip)], normalize, path)
                for clip in clips
                if id(clip) in output.results
            ]
            kept = ({x: row[x] for x in row if x != "hypothesis"} for row in rows if row["cer"] <= limit)
            rejected = [*(row for row in rows if row["cer"] > limit), *map(Finding.as_row, outcome.failures)]
            for file, some in ((_rejected(path), rejected), (path, kept)):
                self._journal.publish(file, encoded("".join(map(as_line, some))))
        table = [_kept_at(each, rows) for each in sorted({*_THRESHOLDS, limit})]
        summary = {
            "max_cer": limit,
            "thresholds": table,
            "rejected": _rejected(path).name,
            "warnings": outcome.warnings,
        }
        totals = _kept_at(math.inf, rows) | summary
        return totals | {"kept": _kept_at(limit, rows), "failed": [each.as_row() for each in outcome.failures]}

    def encoded(self, pipeline: Any, clip: Utterance, result: Any) -> Row:
        row = {"text": pipeline.spaced_like(clip.text or "", result.text), "language": pipeline.language}
        return row | {"duration": result.duration, "warnings": list(result.warnings)}

    def decoded(self, row: Any) -> Any:
        return SimpleNamespace(**row)

    def _summary(self, pipeline: Any, clip: Utterance, result: Any) -> Row:
        return vars(result) if pipeline is None else self.encoded(pipeline, clip, result)

    def _row(self, clip: Utterance, name: str, result: Row, normalize: Normalization, path: Path) -> Row:
        """An empty text is confirmed only by silence."""
        score = Score.of(clip.text or "", result["text"], "", normalize, clip.language or result["language"])
        place = {"offset": clip.offset, "channel_selector": clip.channel}
        duration = round(result["duration"], 5) if clip.offset is None else clip.stated_duration or result["duration"]
        row = {"id": name, "audio_filepath": self._place_of(clip, path), "duration": duration, "text": clip.text}
        row |= {
            key: value
            for key, value in (place | {x: getattr(clip, x) for x in _KEPT_FIELDS}).items()
            if value is not None
        }
        cer = round(score.character_errors / max(score.characters, 1), 4)
        return row | {"hypothesis": result["text"], "cer": cer, "format": _FORMAT}

    def _place_of(self, clip: Utterance, path: Path) -> str:
        """From the manifest's folder for what lies in or below that, so that both can move together."""
        if is_url(audio := str(clip.audio)):
            return audio
        whole, folder = (
            Path(os.path.abspath(os.path.join(self.delivery["folder"], audio))),
            os.path.abspath(path.parent),
        )
        return (whole.relative_to(folder) if whole.is_relative_to(folder) else whole).as_posix()


def _folder_of(data: Any) -> str:
    """What relative paths start from, for a merge that runs elsewhere."""
    return "" if not isinstance(data, str | os.PathLike) or is_url(data) or os.path.isabs(data) else os.getcwd()


def _rejected(path: Path) -> Path:
    return path.with_name(f"{path.stem}.rejected{path.suffix}")


def _kept_at(limit: float, rows: Sequence[Row]) -> Row:
    seconds = [row["duration"] for row in rows if row["cer"] <= limit]
    return {"max_cer": limit, "clips": len(seconds), "hours": sum(seconds) / 3600}
