"""From the chosen token of each frame to text and timed words."""

from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

import numpy as np

from ....data.text.spelling import Spelling
from ....data.text.subwords import text_of, writer_of
from ...transcript import Transcript, Word
from .search.beam import Beam
from .stitching import Frames, Stitcher


class GreedyDecoder:
    def __init__(self, tokenizer: Any, frame_seconds: float) -> None:
        self.tokenizer, self.frame_seconds, self.spelling = tokenizer, frame_seconds, Spelling(tokenizer)
        self._silent, self._text = {tokenizer.pad_token_id, *self.spelling.spaces}, writer_of(tokenizer)

    def __call__(self, frames: Frames, duration: float) -> Transcript:
        if len(frames.ids) == 0:
            return Transcript("", duration)
        starts = np.flatnonzero(np.diff(frames.ids, prepend=-1))
        ends, peaks = np.append(starts[1:], len(frames.ids)), np.maximum.reduceat(frames.probabilities, starts)
        ids, spelling = frames.ids[starts].tolist(), self.spelling
        text, numbers = self._text(ids), np.cumsum([*map(spelling.starts.__contains__, ids)])
        if not len(runs := np.flatnonzero(np.logical_not([*map(self._silent.__contains__, ids)]))):
            return Transcript(text, duration)
        # Among the `runs` that write something, the first of each word and the one after its last.
        firsts = np.flatnonzero(np.diff(numbers[runs], prepend=-1))
        lasts = np.append(firsts[1:], len(runs))
        if len(spellings := text.split()) != len(firsts):  # Decoding each word is several times the work.
            groups = (frames.ids[starts[some]].tolist() for some in np.split(runs, firsts[1:]))
            spellings = [text_of(self.tokenizer, group, False) for group in groups]
        columns = (
            starts[runs[firsts]] * self.frame_seconds,
            np.minimum(ends[runs[lasts - 1]] * self.frame_seconds, duration),
            np.add.reduceat(peaks[runs], firsts, dtype=np.float64) / (lasts - firsts),
        )
        rounded = np.round(columns, 3).tolist()
        return Transcript(
            text, duration, tuple(Word._make(row) for row in zip(spellings, *rounded, strict=True) if row[0])
        )


class Transcription:
    """One clip's, while its windows come in. A `beam` chooses the tokens."""

    def __init__(self, decode: GreedyDecoder, beam: Beam | None = None) -> None:
        self.stitcher, self._decode, self._beam = Stitcher(decode.spelling.blank), decode, beam
        self._chosen: list[Frames] = []
        self._seen = 0
        self._told: list[int] = []
        self._untold: list[int] = []

    def add(self, first_frame: int, row: Frames) -> None:
        self.stitcher.add(first_frame, row)
        self._choose()

    def result(self, seconds: float) -> Transcript:
        self.stitcher.close()
        self._choose()
        return self._decode(Frames.joined(self._chosen + ([self._beam.finish()] if self._beam else [])), seconds)

    def delta(self) -> str:
        """The whole words that have been settled since the last call."""
        new, self._seen = self._chosen[self._seen :], len(self._chosen)
        ids = [id for id, _ in groupby(chain(self._untold, *(frames.ids.tolist() for frames in new)))] if new else []
        self._untold, starts = ids or self._untold, self._decode.spelling.starts
        if not (end := max((index for index, id in enumerate(ids) if id in starts), default=0)):
            return ""
        # With what came before, since the spaces between words depend on both sides.
        tokenizer = self._decode.tokenizer
        if text := text_of(tokenizer, self._told + ids[:end])[len(text_of(tokenizer, self._told)) :]:
            self._told, self._untold = ids[:end], ids[end:]
        return text

    def _choose(self) -> None:
        settled, self.stitcher.settled = self.stitcher.settled, []
        self._chosen += (self._beam.add(each) if self._beam else Frames(*each[:2]) for each in settled)


@dataclass(frozen=True)
class Emissions:
    """What a CTC head gives for a whole clip."""

    frames: Frames
    duration: float
    warnings: tuple[str, ...] = ()
