"""From the likeliest token of each frame to text and timed words."""

from itertools import chain, groupby
from typing import Any

import numpy as np
import regex

from ..transcript import UNSPACED, Transcript, Word
from .stitching import Frames, Stitcher

_STARTS_A_WORD = regex.compile(rf"(?!\p{{M}}){UNSPACED}")


class GreedyDecoder:
    def __init__(self, tokenizer: Any, frame_seconds: float) -> None:
        self.tokenizer, self.frame_seconds = tokenizer, frame_seconds
        vocabulary = tokenizer.get_vocab()
        self.delimiter = vocabulary.get(getattr(tokenizer, "word_delimiter_token", None), vocabulary.get(" "))
        # In a script without spaces, or a vocabulary of phonemes, each token is timed by itself.
        self._alone = {id for token, id in vocabulary.items() if self.delimiter is None or _STARTS_A_WORD.match(token)}

    def __call__(self, frames: Frames, duration: float) -> Transcript:
        if len(frames.ids) == 0:
            return Transcript("", duration)
        starts = np.flatnonzero(np.diff(frames.ids, prepend=-1))
        ends, peaks = np.append(starts[1:], len(frames.ids)), np.maximum.reduceat(frames.probabilities, starts)
        ids, blank = frames.ids[starts].tolist(), self.tokenizer.pad_token_id

        groups: list[list[int]] = [[]]
        for run, id in enumerate(ids):
            if id == self.delimiter or id in self._alone:
                groups.append([])
            if id not in (blank, self.delimiter):
                groups[-1].append(run)
        text, groups = self.tokenizer.decode(ids), list(filter(None, groups))
        spellings = text.split()
        if len(spellings) != len(groups):  # Decoding each word is several times the work.
            spellings = [self.tokenizer.decode([ids[run] for run in runs], group_tokens=False) for runs in groups]
        words = [
            Word(
                spelling,
                round(float(starts[runs[0]]) * self.frame_seconds, 3),
                round(min(float(ends[runs[-1]]) * self.frame_seconds, duration), 3),
                round(float(peaks[runs].mean()), 3),
            )
            for spelling, runs in zip(spellings, groups, strict=True)
        ]
        return Transcript(text, duration, tuple(word for word in words if word.word))


class Transcription(Stitcher):
    """One clip's, while its windows come in."""

    def __init__(self, decode: GreedyDecoder) -> None:
        super().__init__(decode.tokenizer.pad_token_id)
        self._decode, self._seen = decode, 0
        self._told: list[int] = []
        self._untold: list[int] = []

    def result(self, seconds: float) -> Transcript:
        return self._decode(self.whole(), seconds)

    def news(self) -> str:
        """The whole words that have been settled since the last call."""
        new, self._seen = self.settled[self._seen :], len(self.settled)
        ids = [id for id, _ in groupby(chain(self._untold, *(frames.ids.tolist() for frames in new)))] if new else []
        self._untold = ids or self._untold
        if (delimiter := self._decode.delimiter) not in ids:
            return ""
        end, text_of = len(ids) - 1 - ids[::-1].index(delimiter), self._decode.tokenizer.decode
        # With what came before, since the spaces between words depend on both sides.
        if text := text_of(self._told + ids[:end])[len(text_of(self._told)) :]:
            self._told, self._untold = ids[:end], ids[end:]
        return text
