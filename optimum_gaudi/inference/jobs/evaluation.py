"""Scoring transcripts against a corpus."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...data.utterance import Utterance
from ..scoring import NORMALIZATIONS, Score, totals
from ..transcript import Transcript
from .journal import replace_file

PER_CLIP_SUFFIXES = (".csv", ".jsonl")


class Evaluation:
    def __init__(self, normalization: str) -> None:
        self.normalization = normalization
        self._clips: list[tuple[Utterance, str, float, Score]] = []

    def add(self, clip: Utterance, transcript: Transcript) -> None:
        score = Score.of(clip.text or "", transcript.text, normalization=self.normalization)
        self._clips.append((clip, transcript.text, transcript.duration, score))

    def summary(self, worst: int) -> dict[str, Any]:
        ranked = sorted((each for each in self._clips if each[3].errors), key=lambda each: -each[3].errors)[:worst]
        return totals([score for *_, score in self._clips]) | {
            "clips": len(self._clips),
            "audio_seconds": sum(seconds for _, _, seconds, _ in self._clips),
            "normalization": f"{self.normalization}: {NORMALIZATIONS[self.normalization]}",
            "worst": [_row(*each) | {"alignment": each[3].aligned()} for each in ranked],
        }

    def write(self, path: Path) -> None:
        rows = [_row(*each) for each in self._clips]
        path.parent.mkdir(parents=True, exist_ok=True)
        jsonl = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        replace_file(path, jsonl if path.suffix.lower() == ".jsonl" else _as_csv(rows))


def _row(clip: Utterance, text: str, seconds: float, score: Score) -> dict[str, Any]:
    return {
        "id": clip.id,
        "audio": str(clip.audio),
        "duration": seconds,
        "reference": clip.text,
        "text": text,
        "wer": score.errors / score.words if score.words else None,
        "cer": score.character_errors / score.characters if score.characters else None,
        **{name: getattr(score, name) for name in ("substitutions", "deletions", "insertions", "words")},
    }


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
