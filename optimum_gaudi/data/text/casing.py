"""Letter case, which depends on the language: in Turkish, I is the capital of the i without a dot."""

import re
from collections.abc import Iterable

_ALL_CAPITALS = 0.9
_DOTLESS = frozenset(["tr", "tur", "turkish", "az", "aze", "azj", "azerbaijani", "crh"])
_SMALL_DOTLESS, _CAPITAL_DOTTED = "\N{LATIN SMALL LETTER DOTLESS I}", "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}"


def lower(text: str, language: str | None = None) -> str:
    """Of composed text. `str.lower` would leave a dot of its own behind the dotted capital."""
    return (
        (text.replace("I", _SMALL_DOTLESS) if _has_dotless_i(language) else text).replace(_CAPITAL_DOTTED, "i").lower()
    )


def upper(text: str, language: str | None = None) -> str:
    return (text.replace("i", _CAPITAL_DOTTED) if _has_dotless_i(language) else text).upper()


def is_all_capitals(texts: Iterable[str]) -> bool:
    """As LibriSpeech is. A model that knows both cases should not learn to shout."""
    capitals = small = 0
    for text in texts:
        capitals, small = capitals + sum(map(str.isupper, text)), small + sum(map(str.islower, text))
    return capitals > _ALL_CAPITALS * (capitals + small)


def _has_dotless_i(language: str | None) -> bool:
    return language is not None and re.split("[-_]", language.lower())[0] in _DOTLESS
