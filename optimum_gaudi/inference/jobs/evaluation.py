"""Scoring transcripts against a corpus."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...data.utterance import Utterance
from ...printable import printable
from ..scoring import Normalization, Score, totals
from .writing import encoded, replace_file

PER_CLIP_SUFFIXES = (".csv", ".jsonl")


class _Scored(NamedTuple):
    clip: Utterance
    name: str
    text: str
    seconds: float
    score: Score

    def as_row(self) -> dict[str, Any]:
        score = self.score
        return {
            "id": self.name,
            "audio": str(self.clip.audio),
            "duration": self.seconds,
            "reference": self.clip.text,
            "text": self.text,
            "wer": score.errors / score.words if score.words else None,
            "cer": score.character_errors / score.characters if score.characters else None,
            **{name: getattr(score, name) for name in ("substitutions", "deletions", "insertions", "words")},
        }


class Evaluation:
    """One model's. `language` is that of the rows which name none."""

    def __init__(self, model: str, normalization: Normalization, language: str | None) -> None:
        self.model, self._normalization, self._language = model, normalization, language
        self.clips: list[_Scored] = []

    @property
    def scores(self) -> list[Score]:
        return [each.score for each in self.clips]

    def add(self, clip: Utterance, name: str, text: str, seconds: float) -> None:
        score = Score.of(clip.text or "", text, "", self._normalization, clip.language or self._language)
        self.clips.append(_Scored(clip, name, text, seconds, score))

    def keep_only(self, clips: Sequence[Utterance]) -> None:
        wanted = set(map(id, clips))
        self.clips = [each for each in self.clips if id(each.clip) in wanted]

    def summary(self, worst: int) -> dict[str, Any]:
        ranked = sorted((each for each in self.clips if each.score.errors), key=lambda each: -each.score.errors)
        return totals(self.scores) | {
            "clips": len(self.clips),
            "audio_seconds": sum(each.seconds for each in self.clips),
            "worst": [each.as_row() | {"alignment": each.score.aligned()} for each in ranked[:worst]],
        }


def write_report(path: Path, evaluations: Sequence[Evaluation]) -> None:
    """A row per clip, or for several models one per clip and model."""
    rows = [
        each.as_row() | ({"model": evaluation.model} if len(evaluations) > 1 else {})
        for same_clip in zip(*(evaluation.clips for evaluation in evaluations), strict=True)
        for evaluation, each in zip(evaluations, same_clip, strict=True)
    ]
    lines = (printable(json.dumps(row, ensure_ascii=False)) + "\n" for row in rows)
    replace_file(path, encoded("".join(lines) if path.suffix.lower() == ".jsonl" else _as_csv(rows)))


def _as_csv(rows: Sequence[dict[str, Any]]) -> str:
    """For spreadsheets: marked as UTF-8, and with an apostrophe before any text that would run as a formula."""
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(
            f"'{c}" if isinstance(c, str) and c.lstrip().startswith(tuple("=+-@")) else c for c in row.values()
        )
    return f"\ufeff{file.getvalue()}"
