"""Writing aligned recordings as a corpus."""

import io
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import soundfile

from ...data.audio.waveforms import load
from ...data.corpora.inputs import Names
from ...data.corpora.layouts.own_outputs import LEFT_OUT
from ...data.utterance import Utterance
from ...errors import UsageError, first_line
from ...log import logger
from ...printable import printable
from ..jobs.commands import OpenOutput
from ..jobs.output import Output, distinct_clips, file_stem
from ..jobs.writing import check_writable_folder, encoded, replace_file, sole_writer
from .aligner import Alignment
from .sentences import pieces_of

_RATE, _FORMAT = 16_000, 1
_MANIFEST = "metadata.jsonl"


@contextmanager
def open_cuts(
    clips: Sequence[Utterance], settings: Mapping[str, Any], *, beside: OpenOutput, folder: Path, overwrite: bool
) -> Iterator[Output]:
    check_writable_folder(folder, "--cut")
    if not overwrite and any((folder / name).exists() for name in ("clips", LEFT_OUT, _MANIFEST, "metadata.csv")):
        raise UsageError(f"{folder} already holds a corpus. Choose another --cut, or add --overwrite.")
    with sole_writer(folder / ".cut.lock", folder), beside(clips, settings) as output:
        yield _Cuts(distinct_clips(clips), output, folder)


class _Cuts(Output):
    """It needs every clip, also those that the other output has."""

    def __init__(self, clips: Sequence[Utterance], other: Output, folder: Path) -> None:
        self.todo, self.settings, self.spared = list(clips), other.settings, other.spared
        self._other, self._due, self._folder, self._stems = other, set(map(id, other.todo)), folder, Names()
        self._counts, self._seconds = Counter[str | None](), 0.0

    def start(self) -> None:
        self._other.start()
        (self._folder / "clips").mkdir(exist_ok=True)
        for name in (_MANIFEST, LEFT_OUT):
            replace_file(self._folder / name, b"")

    def write(self, clip: Utterance, result: Any) -> None:
        if id(clip) in self._due:
            self._other.write(clip, result)
        try:
            self._cut(clip, result)
        except OSError as error:
            raise UsageError(f"Cannot write {self._folder} ({first_line(error)}). Choose another --cut.") from error

    def end(self, is_finished: bool) -> None:
        self._other.end(is_finished)
        kept = self._counts.pop(None, 0)
        logger.info("%s has %d clips, %.1f min in all.", self._folder, kept, self._seconds / 60)
        if left_out := ", ".join(f"{count} {problem}" for problem, count in self._counts.items()):
            logger.warning("Pieces that were left out: %s. %s lists them.", left_out, self._folder / LEFT_OUT)

    def _cut(self, clip: Utterance, alignment: Alignment) -> None:
        stem = self._stems.new(file_stem(clip.id))
        inherited = {name: value for name in ("split", "speaker", "language") if (value := getattr(clip, name))}
        for number, (text, start, end, confidence, problem) in enumerate(pieces_of(alignment), 1):
            self._counts[problem] += 1
            origin = {
                "source": str(clip.audio),
                "source_span": [start, end],
                "confidence": confidence,
                "format": _FORMAT,
            }
            if problem or start is None or end is None:
                row = {"id": clip.id, "audio": None, "split": clip.split, "problem": problem, "detail": text}
                self._append(LEFT_OUT, row | origin)
                continue
            samples = load(clip.segment(start, end - start), _RATE).clip(-1, 1)
            soundfile.write(content := io.BytesIO(), samples, _RATE, "PCM_16", format="FLAC")
            replace_file(self._folder / (name := f"clips/{stem}-{number:05}.flac"), content.getvalue())
            self._append(_MANIFEST, {"file_name": name, "text": text} | inherited | origin)
            self._seconds += end - start

    def _append(self, name: str, row: Mapping[str, Any]) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(encoded(printable(json.dumps(row, ensure_ascii=False)) + "\n"))
