"""An ARPA file as sorted arrays."""

import gzip
import math
import re
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UsageError, first_line
from .cache import cache_file_of, load_tables, save_tables

MOST_NGRAMS = 200_000_000
_LONGEST_LINE, _MOST_TITLE_LINES = 10_000, 1000
_FIELD = re.compile(rb"[^ \t\r\n]+")
Context = tuple[int, ...]


class ArpaModel:
    """An n-gram takes 16 bytes: the 64-bit hash of its words' ids, its probability and its back-off weight."""

    def __init__(self, path: Path) -> None:
        self._path, self._number, self._ids = path, 0, dict[bytes, int]()
        try:
            kept = cache_file_of(path)
            if found := kept and load_tables(kept):
                spellings, self._tables = found
            else:
                spellings = self._parse()
                if kept:
                    save_tables(kept, spellings, self._tables)
        except (OSError, EOFError, zlib.error) as error:
            raise UsageError(f"Cannot read {path} ({first_line(error)}). Give --lm a whole ARPA file.") from error
        self.words, self.order = [word.decode(errors="replace") for word in spellings], len(self._tables)
        self.start: Context = (spellings.index(b"<s>"),)[: self.order - 1] if b"<s>" in spellings else ()
        self._end = spellings.index(b"</s>") if b"</s>" in spellings else None
        del self._ids

    def score(self, context: Context, word: int | None) -> tuple[float, Context]:
        """The word's log10 probability, and what of the history still matters. None is an unknown word, and gets 0."""
        if word is None:
            return 0.0, ()
        total, words = 0.0, (*context, word)
        while (found := self._find(words)) is None:
            total += (self._find(words[:-1]) or (0.0, 0.0))[1]
            words = words[1:]
        return total + found[0], words[len(words) == self.order :]

    def finish(self, context: Context) -> float:
        return self.score(context, self._end)[0]

    def _find(self, words: Context) -> tuple[float, float] | None:
        (keys, probabilities, weights), key = self._tables[len(words) - 1], hash(words)
        index = bisect_left(keys, key)
        return (probabilities[index], weights[index]) if index < len(keys) and keys[index] == key else None

    def _parse(self) -> list[bytes]:
        with self._path.open("rb") as file:
            is_zipped = file.read(2) == b"\x1f\x8b"
        with gzip.open(self._path) if is_zipped else self._path.open("rb") as stream:
            self._read(self._rows(stream))
        return list(self._ids)

    def _rows(self, stream: Any) -> Iterator[list[bytes]]:
        for self._number, line in enumerate(iter(partial(stream.readline, _LONGEST_LINE), b""), 1):
            # KenLM divides at spaces and tabs only, so a word may be or hold any other white space.
            if fields := _FIELD.findall(line) if b"\f" in line or b"\v" in line else line.split():
                yield fields

    def _read(self, rows: Iterator[list[bytes]]) -> None:
        if not any(row[0].endswith(b"\\data\\") for row in islice(rows, _MOST_TITLE_LINES)):
            raise UsageError(f"{self._path} is neither an ARPA file nor a KenLM binary. Give --lm one of those.")
        counts, row = list[int](), next(rows, [])
        while stated := re.fullmatch(rb"ngram%d=(\d{1,18})" % (len(counts) + 1), b"".join(row)):
            counts, row = [*counts, int(stated[1])], next(rows, [])
        if sum(counts) > MOST_NGRAMS:
            raise UsageError(
                f"{self._path} has {sum(counts):,} n-grams, and the limit is {MOST_NGRAMS:,}. "
                "Prune it, or make it a KenLM binary."
            )
        self._tables = []
        for order, count in enumerate(counts or [0], 1):
            self._expect(row == [b"\\%d-grams:" % order] and bool(counts), f"the heading of the {order}-grams")
            self._tables.append(self._table(islice(rows, count), order, count))
            row = next(rows, [])
        self._expect(row == [b"\\end\\"], "the closing mark")

    def _table(self, rows: Iterator[list[bytes]], order: int, count: int) -> tuple[Any, ...]:
        keys, probabilities, weights, ids = array("q"), array("f"), array("f"), self._ids
        try:
            for row in rows:
                if order == 1:
                    ids.setdefault(row[1], len(ids))
                if not order < len(row) <= order + 2:
                    break
                probabilities.append(max(float(row[0]), -99))
                weights.append(max(float(row[-1]), -99) if len(row) > order + 1 else 0.0)
                keys.append(hash(tuple(map(ids.__getitem__, row[1 : order + 1]))))
        except (ValueError, KeyError, IndexError):
            pass  # It shows in the count.
        self._expect(
            len(keys) == count, f"{order}-gram {len(keys) + 1:,} of {count:,}, in words that the 1-grams list,"
        )
        columns = [np.asarray(column) for column in (keys, probabilities, weights)]
        if not all(math.isfinite(column.sum()) for column in columns[1:]):
            raise UsageError(f"{self._path} has {order}-grams whose figures are not numbers. Build it again.")
        ranks = columns[0].argsort()
        for column in columns:
            column[:] = column[ranks]
        return keys, probabilities, weights

    def _expect(self, is_there: bool, what: str) -> None:
        if not is_there:
            raise UsageError(f"{self._path} lacks {what} at line {self._number:,}. Build or download it again.")
