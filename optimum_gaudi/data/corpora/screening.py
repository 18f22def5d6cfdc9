"""Finding the clips that cannot be used as they are."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ...errors import UsageError
from ...workers.cores import default_workers
from ...workers.pool import WorkerError
from ..audio.decoders import AudioError
from ..hosts import host_pool, killed_its_worker
from ..utterance import TOLERANCE_SECONDS, Utterance

MAX_TRAINING_SECONDS = 600.0
"""The longest clip that training, and its evaluation, take in one pass."""
_CLIPS_WORTH_PROCESSES, _MOST_AT_A_TIME = 256, 128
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


def unreadable(clips: Sequence[Utterance], workers: int | None = None) -> list[Finding]:
    """Reads every header. By default, many clips get a worker per core."""
    unread = [clip for clip in clips if clip.learned.duration is None]
    workers = default_workers() * (len(unread) >= _CLIPS_WORTH_PROCESSES) if workers is None else workers
    results = _each(attrgetter("duration"), unread, workers, "Reading headers")
    pairs = zip(unread, results, strict=True)
    return [Finding(clip, "unreadable", str(result)) for clip, result in pairs if isinstance(result, AudioError)]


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


def decode_all(clips: Sequence[Utterance], rate: int, workers: int) -> tuple[list[Finding], dict[int, bytes]]:
    """Decodes every clip. Returns what is wrong, and by each sound clip's `id()` a digest of its samples."""
    findings, digests = [], {}
    for clip, result in zip(clips, _each(partial(_digest, rate), clips, workers, "Decoding"), strict=True):
        if isinstance(result, AudioError):
            findings.append(Finding(clip, "not finite" if "NaN" in str(result) else "unreadable", str(result)))
        elif result is None:
            findings.append(Finding(clip, "silent", "No sample differs audibly from the rest."))
        else:
            digests[id(clip)] = result
    return findings, digests


def _digest(rate: int, clip: Utterance) -> bytes | None:
    """None for silence."""
    digest, low, high = hashlib.sha256(), np.inf, -np.inf
    for block in filter(len, clip.blocks(rate)):
        digest.update(block.tobytes())
        low, high = min(low, block.min()), max(high, block.max())
    return None if high - low < _SILENCE else digest.digest()


def _each(work: Callable[[Utterance], Any], clips: Sequence[Utterance], workers: int, title: str) -> Iterator[Any]:
    """A result or an AudioError for each. The clips here learn what reading them has shown."""
    size = min(len(clips) // (8 * workers or 1) + 1, _MOST_AT_A_TIME)
    portions = (range(first, min(first + size, len(clips))) for first in range(0, len(clips), size))
    with (
        closing(host_pool(min(workers, len(clips)), [clips])) as pool,
        tqdm(None, title, len(clips), unit="clip", leave=False, disable=None, delay=2) as bar,
    ):

        def submit(indices: range) -> Future[Any]:
            seconds = sum(clips[index].learned.duration or 0 for index in indices)
            return pool.submit(_inspect, work, clips, indices, audio_seconds=seconds)

        def results(indices: range, future: Future[Any], is_suspect: bool) -> list[Any]:
            if not isinstance(error := future.exception(), WorkerError):
                return future.result()
            if is_suspect:
                return [(killed_its_worker((clip := clips[indices[0]]).audio, error), clip.learned)]
            return [results(alone := range(index, index + 1), submit(alone), True)[0] for index in indices]

        for indices, future in pool.in_order(submit, portions):
            bar.update(len(indices))
            for index, (result, learned) in zip(indices, results(indices, future, False), strict=True):
                clips[index].learned = learned
                yield result


def _inspect(work: Callable[[Utterance], Any], clips: Sequence[Utterance], indices: range) -> list[Any]:
    results = []
    for clip in map(clips.__getitem__, indices):
        try:
            result = work(clip)
        except AudioError as error:
            result = AudioError(str(error))
        results.append((result, tuple(clip.learned)))
    return results
