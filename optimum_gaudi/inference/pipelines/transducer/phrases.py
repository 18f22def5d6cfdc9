"""From hotwords to the automaton that the decoder's step reads.

It follows letters, not one sequence of tokens: a model seldom divides a rare word as its tokenizer would.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ....data.text.spelling import Spelling
from ....errors import UsageError
from ....models.transducer.boosting import MOST_ARCS, MOST_ARCS_OF_A_NODE, NOWHERE, UNITS_PER_NAT, Automaton

# In nats. A greedy search cannot take a token back, so one that begins a phrase gets little.
_PER_LETTER, _PER_LETTER_BEFORE, _MOST = 0.7, 2.0, 20.0
_TOO_MANY = "The hotwords are too many or too long for a transducer. Give up to about 50,000 letters."
# Finding out that these do not fit would take seconds.
_HOPELESS_LETTERS = 100_000


class Phrases:
    def __init__(self, spelling: Spelling, tokens: int) -> None:
        """The model has so many `tokens`."""
        self._spelling, self._tokens, special = spelling, tokens, set(spelling.tokenizer.all_special_ids)
        self._ids = {text: id for id, text in spelling.written.items() if id < tokens and id not in special}
        self._longest = max(map(len, self._ids))

    def __call__(self, hotwords: Sequence[str]) -> Automaton | None:
        if sum(map(len, hotwords)) > _HOPELESS_LETTERS:
            raise UsageError(_TOO_MANY)
        arcs = defaultdict[str, dict[int, str]](dict)
        for phrase in (phrase for each in hotwords for phrase in self._spellings(each)):
            for start in range(len(phrase)):
                for end in range(start + 1, min(start + self._longest, len(phrase)) + 1):
                    if (token := self._ids.get(phrase[start:end])) is not None:
                        arcs[phrase[:start].lower()][token] = phrase[:end].lower()
        return self._laid_out(tuple(hotwords), arcs.pop(""), arcs) if hotwords else None

    def _spellings(self, hotword: str) -> Iterator[str]:
        """As it was typed, and as a sentence would begin. One that is all in one case may be a name, or no acronym."""
        forms = {hotword, hotword[0].upper() + hotword[1:]}
        forms |= (
            {hotword.title()}
            if hotword.islower()
            else {hotword.title(), hotword.lower()}
            if hotword.isupper()
            else set()
        )
        for form in sorted(forms):
            ids, lacking = self._spelling.tokens(form)
            if not lacking:
                yield "".join(self._spelling.written[id] for id in ids)

    def _laid_out(self, key: Sequence[str], first: dict[int, str], arcs: dict[str, dict[int, str]]) -> Automaton:
        """A node with too many arcs keeps the shortest, by which every phrase can still be spelled."""
        kept = {
            node: sorted(own.items(), key=lambda arc: len(arc[1]))[:MOST_ARCS_OF_A_NODE] for node, own in arcs.items()
        }
        *offsets, count = np.cumsum([1, *map(len, kept.values())]).tolist()
        if count > MOST_ARCS - MOST_ARCS_OF_A_NODE:
            raise UsageError(_TOO_MANY)
        nodes, starts = dict(zip(kept, offsets, strict=True)), np.zeros((self._tokens, 2), np.int32)
        for token, target in first.items():
            starts[token] = nodes.get(target, NOWHERE), _bonus("", target)
        rows = [
            (nodes[node], token, nodes.get(target, NOWHERE), _bonus(node, target))
            for node, own in kept.items()
            for token, target in own
        ]
        return Automaton(key, starts, np.array([(NOWHERE, 0, NOWHERE, 0), *rows], np.int32))


def _bonus(before: str, after: str) -> int:
    matched, letters = len(before.replace(" ", "")), len(after.replace(" ", ""))
    return round(UNITS_PER_NAT * min(_PER_LETTER * (letters - matched) + _PER_LETTER_BEFORE * matched, _MOST))
