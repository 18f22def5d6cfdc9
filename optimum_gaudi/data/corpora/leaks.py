"""Finding the training clips whose audio another split holds out."""

import hashlib
import math
import os
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, product
from typing import Any

from ..audio.decoders import AudioError
from ..utterance import Utterance
from .recognition import file_keys
from .screening import Finding

_LAST_BYTES, _RATE = 4096, 16_000


def leaks(train: Sequence[Utterance], held_out: Iterable[Utterance], overlaps: bool, copies: bool) -> Iterator[Finding]:
    """Those that are a held-out segment, or share a file with a held-out clip while either is all of it.

    With `overlaps`, half a segment is enough. With `copies`, files that decode to the same samples count as one.
    """
    key, held = file_keys(), defaultdict[int, list[Utterance]](list)
    for clip in held_out:
        held[key(clip.audio)].append(clip)
    if not held:
        return
    keys = [key(clip.audio) for clip in train]
    unmatched = {each: clip for each, clip in zip(keys, train, strict=True) if copies and each not in held}
    originals = _originals_of(unmatched, {each: clips[0] for each, clips in held.items()})
    near = {each: _neighbours(clips) for each, clips in held.items()}
    for clip, own in zip(train, keys, strict=True):
        files = [own] if own in held else chain.from_iterable(originals.get(own, ()))
        others = (other for each in files for other in near[each](clip))
        if other := next((other for other in others if _share_audio(clip, other, overlaps)), None):
            detail = f"It has the audio of {other.id}{f' in {other.split}' if other.split else ''}."
            yield Finding(clip, "also in the evaluation split", detail)


def _neighbours(clips: list[Utterance]) -> Callable[[Utterance], Sequence[Utterance]]:
    """A function that gives those of one file's `clips` which may overlap a clip."""
    clips.sort(key=_start)
    longest = max(map(_length, clips))

    def near(clip: Utterance) -> Sequence[Utterance]:
        first = bisect_left(clips, _start(clip) - longest, key=_start)
        return clips[first : bisect_right(clips, _start(clip) + _length(clip), key=_start)]

    return near


def _start(clip: Utterance) -> float:
    return clip.offset or 0.0


def _length(clip: Utterance) -> float:
    return math.inf if clip.offset is None or clip.stated_duration is None else clip.stated_duration


def _share_audio(first: Utterance, second: Utterance, overlaps: bool) -> bool:
    if None not in (first.channel, second.channel) and first.channel != second.channel:
        return False
    if first.offset is None or second.offset is None or first.offset == second.offset:
        return True
    shared = min(first.offset + _length(first), second.offset + _length(second)) - max(first.offset, second.offset)
    return overlaps and shared >= min(_length(first), _length(second)) / 2


def _originals_of(train: Mapping[int, Utterance], held: Mapping[int, Utterance]) -> dict[int, list[list[int]]]:
    """For each training file, the held-out files with its samples, by format. Both are given by their keys.

    Each test is dearer than the last, and sees only the files that are still alike, so few are decoded.
    """
    found = defaultdict[int, list[list[int]]](list)
    samples: Any = cache(_samples)
    for (kind, ours), (other_kind, theirs) in product(_by_format(train).items(), _by_format(held).items()):
        marks: Any = dict.fromkeys(ours, ()), dict.fromkeys(theirs, ())
        tests: list[Callable[[Utterance], object]] = [_seconds, lambda clip: samples(clip.audio)]
        for test in [_ending, *tests] if kind == other_kind else tests:
            marks = [_marked(side, files, test) for side, files in zip(marks, (train, held), strict=True)]
            shared = set(marks[0].values()) & set(marks[1].values())
            marks = [{each: mark for each, mark in side.items() if mark in shared} for side in marks]
        alike = defaultdict(list)
        for each, mark in marks[1].items():
            alike[mark].append(each)
        for each, mark in marks[0].items():
            found[each].append(alike[mark])
    return found


def _marked(marks: dict[int, Any], files: Mapping[int, Utterance], test: Callable[[Utterance], object]) -> Any:
    marked = {}
    for each, mark in marks.items():
        with suppress(AudioError, OSError):  # What cannot be read is neither trained on nor scored.
            marked[each] = hash((mark, test(files[each])))
    return marked


def _by_format(files: Mapping[int, Utterance]) -> dict[str | None, list[int]]:
    groups = defaultdict(list)
    for each, clip in files.items():
        groups[os.path.splitext(clip.audio)[1].lower() if isinstance(clip.audio, str) else None].append(each)
    return groups


def _ending(clip: Utterance) -> object:
    """Tags mostly stand at the start, so a copy with other tags ends alike."""
    if not isinstance(clip.audio, str):
        return clip.audio.digest()
    with open(clip.audio, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _LAST_BYTES, 0))
        return file.read()


def _seconds(clip: Utterance) -> float:
    return round((clip if clip.offset is None else Utterance("", clip.audio)).duration, 3)


def _samples(audio: Any) -> bytes:
    digest = hashlib.sha256()
    for block in Utterance("", audio).blocks(_RATE):
        digest.update(block.tobytes())
    return digest.digest()


class LeakGuard:
    """For clips that come a few at a time. Each is compared only with the held-out files of its own length."""

    def __init__(self, held_out: Iterable[Utterance]) -> None:
        self._by_length = defaultdict[float, list[Utterance]](list)
        for clip in held_out:
            with suppress(AudioError):
                self._by_length[_seconds(clip)].append(clip)

    def __call__(self, clips: Sequence[Utterance]) -> Iterator[Finding]:
        for clip in clips if self._by_length else ():
            yield from leaks([clip], self._by_length.get(_seconds(clip), ()), True, True)
