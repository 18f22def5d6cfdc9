"""Finding the clips that cannot be used as they are."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

import numpy as np
from tqdm.auto import tqdm

from ...errors import UsageError
from ..audio.decoders import AudioError
from ..utterance import TOLERANCE_SECONDS, Utterance

Result = TypeVar("Result")

MAX_TRAINING_SECONDS = 600.0
"""The longest clip that training, and its evaluation, take in one pass."""
_SILENCE = 1e-4  # A range of three steps of 16-bit audio.


@dataclass(frozen=True, slots=True)
class Finding:
    clip: Utterance
    problem: str
    """The kind, worded to follow "3 clips"."""
    detail: str = ""

    def as_row(self) -> dict[str, str | None]:
        clip = self.clip
        return {
            "id": clip.id,
            "audio": str(clip.audio),
            "split": clip.split,
            "problem": self.problem,
            "detail": self.detail,
        }


def without(clips: Sequence[Utterance], findings: Iterable[Finding]) -> list[Utterance]:
    found = {id(finding.clip) for finding in findings}
    return [clip for clip in clips if id(clip) not in found]


def by_problem(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.problem].append(finding)
    return groups


def unreadable(clips: Sequence[Utterance], threads: int = 1) -> list[Finding]:
    """Reads every header."""

    def inspect(clip: Utterance) -> Finding | None:
        try:
            clip.duration  # noqa: B018
        except AudioError as error:
            return Finding(clip, "unreadable", str(error))
        return None

    return list(filter(None, _each(inspect, clips, threads, "Reading headers")))


def refuse_if_mostly_unreadable(clips: Sequence[Utterance], findings: Sequence[Finding], share: float) -> None:
    """So many faults have one cause, most often paths from another machine."""
    if not findings or len(findings) < share * len(clips):
        return
    first = findings[0]
    if len(clips) == 1:
        raise UsageError(first.detail)
    missing = isinstance(first.clip.audio, str) and not os.path.exists(first.clip.audio)
    detail = f"{first.clip.audio} does not exist. If the audio has moved, name its folder with --audio_root."
    raise UsageError(f"{len(findings)} of {len(clips)} clips cannot be read. {detail if missing else first.detail}")


def unfit(clips: Iterable[Utterance], needs: str | None) -> Iterator[Finding]:
    """What the headers of readable clips and the manifest show."""
    for clip in clips:
        if clip.duration == 0:
            yield Finding(clip, "empty", "It has no samples.")
        elif needs is not None and getattr(clip, needs) is None:
            yield Finding(clip, f"without a {needs}", f"The corpus gives it no {needs}.")


def repaired(clips: Iterable[Utterance]) -> Iterator[Finding]:
    """What reading the clips has shown so far."""
    return (Finding(clip, problem, detail) for clip in clips for problem, detail in clip.repairs.items())


def misstated(clips: Iterable[Utterance]) -> Iterator[Finding]:
    for clip in clips:
        if (stated := clip.stated_duration) is not None and clip.offset is None and not clip.is_cut_short:
            allowed = TOLERANCE_SECONDS if stated % 1 else 1  # Whole seconds are taken to be rounded.
            if abs(stated - clip.duration) > allowed:
                detail = f"Its duration is {clip.duration:.2f} s, not {stated:g} s."
                yield Finding(clip, "not as long as the manifest says", detail)


def repeated(clips: Iterable[Utterance], key: Callable[[Utterance], object]) -> Iterator[Finding]:
    """Each clip whose `key` an earlier one has."""
    first: dict[object, Utterance] = {}
    for clip in clips:
        if (earlier := first.setdefault(key(clip), clip)) is not clip:
            problem = "duplicated" if earlier.split == clip.split else "in two splits"
            yield Finding(
                clip, problem, f"It has the audio of {earlier.id}{f' in {earlier.split}' if earlier.split else ''}."
            )


def decode_all(clips: Sequence[Utterance], rate: int, threads: int) -> tuple[list[Finding], dict[int, bytes]]:
    """Decodes every clip. Returns what is wrong, and by each sound clip's `id()` a digest of its samples."""

    def inspect(clip: Utterance) -> Finding | bytes:
        digest, low, high = hashlib.sha256(), np.inf, -np.inf
        try:
            for block in filter(len, clip.blocks(rate)):
                digest.update(block.tobytes())
                low, high = min(low, block.min()), max(high, block.max())
        except AudioError as error:
            return Finding(clip, "not finite" if "NaN" in str(error) else "unreadable", str(error))
        return (
            Finding(clip, "silent", "No sample differs audibly from the rest.")
            if high - low < _SILENCE
            else digest.digest()
        )

    results = list(_each(inspect, clips, threads, "Decoding"))
    digests = {id(clip): result for clip, result in zip(clips, results, strict=True) if isinstance(result, bytes)}
    return [result for result in results if isinstance(result, Finding)], digests


def _each(
    work: Callable[[Utterance], Result], clips: Sequence[Utterance], threads: int, title: str
) -> Iterator[Result]:
    remaining = iter(tqdm(clips, title, unit="clip", leave=False, disable=None, delay=2))
    with ThreadPoolExecutor(threads) as pool:
        # In portions: the pool would hold a future for every clip at once.
        while portion := list(islice(remaining, 256)):
            yield from pool.map(work, portion) if threads > 1 else map(work, portion)
