"""What each token adds to a hypothesis, beyond its acoustic score. All scores are natural logarithms."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from .....data.text.spelling import Spelling
from ...hotwords import words_of
from .lexicon import Lexicon

# In log10. The models' own figures for <unk> range from -1 to -100, so they are not used.
UNKNOWN_WORD, UNKNOWN_LETTER, UNLISTED_HOTWORD = -8.0, -0.2, -6.0
UNKNOWN_PER_DECADE = -1.75
HOTWORD_LETTER, HOTWORD_MOST = 1.5, 12.0
_CACHED = 1 << 16


class State(NamedTuple):
    """All of a hypothesis's past that bears on its future."""

    context: Any
    word: str
    """As far as it has been spelled."""
    phrase: str
    """The longest end of the finished words with which a hotword begins, each followed by a space."""


class Scorer:
    """An unfinished word is advanced its best prospect, which is taken back when it ends. So prospects only prune."""

    def __init__(
        self, spelling: Spelling, lexicon: Lexicon | None, hotwords: Sequence[str], lm_weight: float, word_bonus: float
    ) -> None:
        self.spelling, self._lexicon = spelling, lexicon
        self._weight, self._bonus = lm_weight * math.log(10), word_bonus
        self._unknown = unknown_word(len(lexicon.ids)) if lexicon else 0.0
        fold = lexicon.fold if lexicon else str
        self._letters = {id: fold(text) for id, text in spelling.letters.items()}
        self._phrases = {fold("".join(f"{word} " for word in words_of(each, spelling))) for each in hotwords}
        self._beginnings = {phrase[:end] for phrase in self._phrases for end in range(1, len(phrase) + 1)}
        self._hot = {word for phrase in self._phrases for word in phrase.split()}
        self._hot_beginnings = {word[:end] for word in self._hot for end in range(1, len(word) + 1)}
        self.start = State(lexicon.model.start if lexicon else None, "", "")
        self.step, self._prospect = lru_cache(_CACHED)(self._step), lru_cache(_CACHED)(self._prospect_of)

    def finish(self, state: State) -> float:
        after, score = self._end_word(state)
        score += self._weight * self._lexicon.model.finish(after.context) if self._lexicon else 0.0
        return score - self._prospect(state.word, state.phrase)

    def _step(self, state: State, token: int) -> tuple[State, float]:
        after, score = self._end_word(state) if token in self.spelling.starts else (state, 0.0)
        word = after.word + self._letters.get(token, "")
        if not (self._lexicon or word in self._hot_beginnings or not word):
            word = "\0"  # Without a model all other words are alike, and their hypotheses merge.
        score += self._prospect(word, after.phrase) - self._prospect(state.word, state.phrase)
        return after._replace(word=word), score

    def _end_word(self, state: State) -> tuple[State, float]:
        context, word, phrase = state
        if not word:
            return state, 0.0
        endings = self._endings(phrase, f"{word} ")
        score = sum(_bonus_for(ending) for ending in endings if ending in self._phrases)
        if self._lexicon:
            probability, context = self._lexicon.model.score(context, id := self._lexicon.ids.get(word))
            score += self._weight * (self._unlisted(word, self._hot) if id is None else probability) + self._bonus
        return State(context, "", next(iter(endings), "")), score

    def _prospect_of(self, word: str, phrase: str) -> float:
        # A phrase that is whole has been paid.
        endings = [ending for ending in self._endings(phrase, word) if ending not in self._phrases]
        score = _bonus_for(endings[0]) if endings else 0.0
        if self._lexicon and word:
            best = self._lexicon.best_from(word)
            score += self._weight * max(self._unlisted(word, self._hot_beginnings), -math.inf if best is None else best)
        return score

    def _endings(self, phrase: str, word: str) -> list[str]:
        """Those with which a hotword begins, the longest first."""
        starts = [0, *(index + 1 for index, letter in enumerate(phrase) if letter == " ")]
        return [ending for start in starts if (ending := phrase[start:] + word) in self._beginnings]

    def _unlisted(self, word: str, hot: set[str]) -> float:
        unknown = self._unknown + UNKNOWN_LETTER * len(word)
        return max(UNLISTED_HOTWORD, self._unknown) if word in hot else unknown


def unknown_word(vocabulary: int) -> float:
    """A model of few words must expect others. If each cost much, the search would glue them together to save that."""
    return max(UNKNOWN_WORD, UNKNOWN_PER_DECADE * math.log10(max(vocabulary, 1)))


def _bonus_for(text: str) -> float:
    """A short word resembles more others, and gets less."""
    return min(HOTWORD_LETTER * len(text.replace(" ", "")), HOTWORD_MOST)
