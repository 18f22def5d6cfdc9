"""Writing aligned recordings as a corpus."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import soundfile

from ..data.audio.waveforms import load
from ..data.corpora.layouts.own_outputs import LEFT_OUT, UNFINISHED
from ..data.utterance import Utterance
from ..errors import UsageError
from ..files import encoded, replace_file
from ..inference.pipelines.align.aligner import Alignment
from ..inference.pipelines.align.sentences import pieces_of
from ..log import logger
from .destinations import locked
from .formats import as_line
from .journal import Journal
from .outputs import Collected, Output
from .settings import Settings
from .sources import distinct

_RATE, _FORMAT = 16_000, 1
_MANIFEST = "metadata.jsonl"


@contextmanager
def open_cuts(folder: Path, clips: Sequence[Utterance], settings: Settings, overwrite: bool) -> Iterator[Output]:
    with locked(folder, "cut", folder, "--cut") as journal:
        is_taken = any((folder / name).exists() for name in ("clips", LEFT_OUT, _MANIFEST, "metadata.csv"))
        if is_taken and not (overwrite or journal.exists()):
            raise UsageError(f"{folder} already holds a corpus. Choose another --cut, or add --overwrite.")
        yield _Cuts(clips := distinct(clips), Journal(journal, settings, clips, overwrite), folder)


class _Cuts(Collected):
    """The manifests are written last. Until then a file in the folder tells every reader that it is unfinished."""

    _journal: Journal
    names_files = True

    def __init__(self, clips: Sequence[Utterance], journal: Journal, folder: Path) -> None:
        super().__init__(clips, journal, folder, self._cut)
        self._folder = folder
        self._is_due = self.todo or (folder / UNFINISHED).exists() or not (folder / _MANIFEST).exists()
        for name in (_MANIFEST, LEFT_OUT) if self._is_due else ():
            journal.claim(folder / name)

    def start(self, pipeline: Any) -> None:
        if self._is_due:
            replace_file(self._folder / UNFINISHED, b"Run the align command again to finish this corpus.\n")
        super().start(pipeline)
        (self._folder / "clips").mkdir(exist_ok=True)

    def end(self, is_finished: bool) -> None:
        if is_finished and self._is_due:
            order = {name: position for position, name in enumerate(self.names.values())}
            entries = sorted(self._journal.entries.values(), key=lambda entry: order.get(entry.name, -1))
            rows = [row for entry in entries for row in entry.result]
            kept, left = [row for row in rows if "file_name" in row], [row for row in rows if "problem" in row]
            for name, some in ((LEFT_OUT, left), (_MANIFEST, kept)):
                self._journal.publish(self._folder / name, encoded("".join(map(as_line, some))))
            (self._folder / UNFINISHED).unlink()
            minutes = sum(row["source_span"][1] - row["source_span"][0] for row in kept) / 60
            logger.info("%s has %d clips, %.1f min in all.", self._folder, len(kept), minutes)
            if counts := ", ".join(f"{n} {problem}" for problem, n in Counter(row["problem"] for row in left).items()):
                logger.warning("Pieces that were left out: %s. %s lists them.", counts, self._folder / LEFT_OUT)
        super().end(is_finished)

    def _cut(self, pipeline: Any, clip: Utterance, alignment: Alignment) -> list[dict[str, Any]]:
        """Writes its clips' audio, and returns their rows and those of the pieces that are left out."""
        rows, stem, earlier = list[dict[str, Any]](), self.names[id(clip)], self._journal.entry_of(clip)
        for row in earlier.result if earlier else ():
            if "file_name" in row:
                (self._folder / "clips" / Path(row["file_name"]).name).unlink(missing_ok=True)
        inherited = {name: value for name in ("split", "speaker", "language") if (value := getattr(clip, name))}
        for number, (text, start, end, confidence, problem, speaker) in enumerate(pieces_of(alignment), 1):
            origin = {"source": str(clip.audio), "source_span": [start, end], "confidence": confidence}
            if problem or start is None or end is None:
                row = {"id": clip.id, "audio": None, "split": clip.split, "problem": problem, "detail": text}
            else:
                samples = load(clip.segment(start, end - start), _RATE).clip(-1, 1)
                soundfile.write(content := io.BytesIO(), samples, _RATE, "PCM_16", format="FLAC")
                replace_file(self._folder / (name := f"clips/{stem}-{number:05}.flac"), content.getvalue())
                row = {"file_name": name, "text": text} | inherited | ({"speaker": speaker} if speaker else {})
            rows.append(row | origin | {"format": _FORMAT})
        return rows
