"""Tar shards and stores as a corpus for `check`, with all that decoding shows found in one pass."""

from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from typing import NamedTuple

from ...errors import UsageError
from ...stores import checked, is_url
from ..audio.held import Held
from ..utterance import Utterance
from .archives.finding import Archive, expanded, names_archives
from .corpus import Corpus, ReadOptions
from .inputs import Inputs
from .layouts import Part
from .member_lists import names_members
from .recognition import Listing
from .screening import Finding, decode_all
from .streaming import streamed

_CLIPS_AT_A_TIME, _RATE = 256, 16_000


class Decoded(NamedTuple):
    corpus: Corpus
    """Its clips know their durations, and cannot be opened again."""
    findings: list[Finding]
    digests: dict[int, bytes]


def decoded_in_one_pass(data: str, options: ReadOptions, allowed: Sequence[str], workers: int) -> Decoded | None:
    """None for a corpus on a disk."""
    if not (
        allowed or any(is_url(name) or names_archives(name) or names_members(name) for name in expanded(checked(data)))
    ):
        return None
    if not (inputs := Inputs(data, None, options, allowed)).is_streamed:
        return None
    clips, findings, digests = list[Utterance](), list[Finding](), dict[int, bytes]()
    with closing(streamed(inputs, inputs.units)) as pairs:
        coming = (clip for _, clip in pairs if clip)
        while some := list(islice(coming, _CLIPS_AT_A_TIME)):
            found, new = decode_all(some, _RATE, workers)
            details = {id(finding.clip): finding.detail for finding in found}
            for clip in some:
                clip.audio = Held(str(clip.audio), problem=details.get(id(clip)))
            clips += some
            digests |= new
            findings += (finding for finding in found if finding.clip.learned.duration is not None)
    if not clips:
        raise UsageError(f"{data} has no clip. Name tar shards or a corpus.")
    kinds = {unit.kind if isinstance(unit, Archive) else "objects": "read in one pass" for unit in inputs.units}
    return Decoded(Corpus(data, [Listing(Part(None, lambda _: clips, []), options)], kinds), findings, digests)
