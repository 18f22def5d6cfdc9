"""Which hotwords a vocabulary of letters or subwords can take."""

from collections.abc import Sequence

from ...data.text.spelling import Spelling
from ...errors import UsageError, some_of

_MOST_HOTWORDS, _LONGEST_HOTWORD = 10_000, 100


def usable_hotwords(hotwords: Sequence[str], spelling: Spelling, warnings: list[str] | None) -> Sequence[str]:
    """One that cannot be spelled is refused. Given a list for `warnings`, it is noted there and left out."""
    if len(hotwords) > _MOST_HOTWORDS or (warnings is None and any(len(each) > _LONGEST_HOTWORD for each in hotwords)):
        raise UsageError(f"Give up to {_MOST_HOTWORDS:,} hotwords, of up to {_LONGEST_HOTWORD} characters each.")
    if not (unspelled := [each for each in hotwords if len(each) > _LONGEST_HOTWORD or not words_of(each, spelling)]):
        return hotwords
    if warnings is None:
        raise UsageError(f"The model's vocabulary cannot spell the hotword {unspelled[0]!r}. Write it as it is said.")
    warnings.append(f"The model cannot spell {some_of([ascii(x[:50]) for x in unspelled])}, so did not use that.")
    return tuple(sorted(set(hotwords).difference(unspelled)))


def words_of(hotword: str, spelling: Spelling) -> Sequence[str]:
    """As the model would write them. None if it lacks a letter."""
    ids, lacking = spelling.tokens(hotword)
    return () if lacking else spelling.words(ids)
