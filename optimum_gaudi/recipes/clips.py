"""The clips that a run trains and evaluates on, and the record of those that it leaves out."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from ..data.corpora.layouts import Omission
from ..data.corpora.layouts.own_outputs import LEFT_OUT
from ..data.corpora.screening import Finding, by_problem, without
from ..data.streams.tally import MOST_UNASKED_SHARE
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..log import logger

RULES = 3
"""The version of the rules that choose and batch a run's clips. Checkpoints note it, and a resumed run keeps its own.

Version 1 chose checkpoints on the test split, ended CTC clips at 20 s, trained on unknown tokens, forced masks on short
clips, and knew a held-out clip only by its path. Up to version 2, `pretrain` held out a corpus's last clips.
"""


class TooFewClipsError(UsageError):
    def __init__(self, message: str, findings: list[Finding]) -> None:
        super().__init__(message)
        self.findings = findings


@dataclass
class Clips:
    train: list[Utterance]
    evaluation: list[Utterance]
    """For the final score."""
    validation: list[Utterance] = field(default_factory=list)
    """For the scores during training, where those are not of `evaluation`."""
    rules: int = RULES
    evaluation_split: str | None = None
    validation_split: str | None = None
    left_out: list[Finding] = field(default_factory=list)
    omissions: list[Omission] = field(default_factory=list)
    """What the corpus holds in no split."""
    samples: dict[str, list[Utterance]] = field(default_factory=dict)
    """For each corpus that is streamed, those that stand for it in `train`, as they were selected."""
    unusual: set[int] = field(default_factory=set)
    """The `id()` of each of those that was picked for a rare letter or length. They count in no share."""
    held_out: list[Utterance] = field(default_factory=list)
    """With a stream, those whose audio it may not bring."""
    _late: set[int] = field(default_factory=set)
    _counts: Counter[str] = field(default_factory=Counter)
    _unasked_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def everything(self) -> list[Utterance]:
        return self.train + self.evaluation + self.validation

    @property
    def typical(self) -> list[Utterance]:
        return [clip for clip in self.train if id(clip) not in self.unusual] if self.unusual else self.train

    def leave_out(self, findings: Iterable[Finding], *, of_evaluation_too: bool = False) -> None:
        findings, had_training, had_validation = list(findings), bool(self.train), bool(self.validation)
        self.left_out += findings
        self.train = without(self.train, findings)
        if of_evaluation_too:
            self.evaluation, self.validation = without(self.evaluation, findings), without(self.validation, findings)
        has_lost_validation = had_validation and not self.validation
        if has_lost_validation or (not self.train and (had_training or not self.evaluation)):
            reasons = "; ".join(f"{len(group)} are {problem}" for problem, group in by_problem(self.left_out).items())
            message = f"No {'validation ' * has_lost_validation}clip is left: {reasons}."
            raise TooFewClipsError(f"{message} Change the limits or the corpus.", self.left_out)

    def leave_out_unasked(self, findings: Iterable[Finding], remedy: str, *, of_evaluation_too: bool = False) -> None:
        """For a limit that the user did not set. Together, such limits may take a tenth of a phase's audio."""
        findings, phases = list(findings), {"training": self.typical}
        phases |= {"evaluation": self.evaluation, "validation": self.validation} if of_evaluation_too else {}
        for phase, clips in phases.items() if findings and self.rules > 1 else ():
            before = self._unasked_seconds.get(phase, 0.0)
            total = before + _seconds_of(clips)
            lost = self._unasked_seconds[phase] = total - _seconds_of(without(clips, findings))
            if lost > MOST_UNASKED_SHARE * total:
                raise TooFewClipsError(
                    f"{_as_time(lost)} of the {_as_time(total)} of {phase} audio would be left out, in clips "
                    f"{findings[0].problem}. {remedy}",
                    self.left_out + findings,
                )
        self.leave_out(findings, of_evaluation_too=of_evaluation_too)

    def report(self, folder: Path | None, goes_on: bool = False) -> None:
        """Log what was left out, and with a `folder` list it there. A stream that `goes_on` keeps its list."""
        sampled = {id(clip) for clips in self.samples.values() for clip in clips}  # They will come again.
        self.left_out = [finding for finding in self.left_out if id(finding.clip) not in sampled]
        for problem, group in by_problem(self.left_out).items():
            clips = [finding.clip for finding in group]
            length = "" if problem == "unreadable" else f", {_as_time(_seconds_of(clips))} in all"
            ids = some_of([clip.id for clip in clips])
            logger.warning("Left out: %d clips %s (%s)%s. %s", len(group), problem, ids, length, group[0].detail)
        if folder is not None and not goes_on:
            (folder / LEFT_OUT).unlink(missing_ok=True)
            if self.left_out or self.omissions:
                _append(folder, chain(map(Finding.as_row, self.left_out), map(_as_row, self.omissions)))
                logger.info("%s lists them all.", folder / LEFT_OUT)

    def report_late(self, folder: Path, clip: Any, problem: str) -> None:
        """For a fault that only decoding shows."""
        if self._is_new(clip):
            logger.warning("%s It is neither trained on nor scored.", problem)
            _append(folder, [Finding(clip, "unreadable", problem).as_row()])

    def report_streamed(self, folder: Path, findings: Sequence[Finding]) -> None:
        """Each problem is logged the first time, and again whenever it has become twice as frequent."""
        new = [finding for finding in findings if self._is_new(finding.clip)]
        for problem, group in by_problem(new).items():
            before, self._counts[problem] = self._counts[problem], self._counts[problem] + len(group)
            if self._counts[problem].bit_length() > before.bit_length():
                first, count = group[0], self._counts[problem]
                logger.warning("Left out so far: %d clips %s (%s). %s", count, problem, first.clip.id, first.detail)
        if new:
            _append(folder, map(Finding.as_row, new))

    def _is_new(self, clip: Utterance) -> bool:
        if is_new := (key := hash((clip.id, str(clip.audio), clip.offset))) not in self._late:
            self._late.add(key)
        return is_new


def _seconds_of(clips: Sequence[Utterance]) -> float:
    return sum(clip.duration for clip in clips)


def _as_time(seconds: float) -> str:
    return (
        f"{seconds / 3600:.1f} h"
        if seconds >= 3600
        else f"{seconds / 60:.1f} min"
        if seconds >= 60
        else f"{seconds:.1f} s"
    )


def _as_row(omission: Omission) -> dict[str, str | None]:
    audio = omission.name if omission.kind == "audio" else None
    return {"id": None, "audio": audio, "split": None, "problem": omission.reason, "detail": omission.name}


def _append(folder: Path, rows: Iterable[dict[str, str | None]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LEFT_OUT).open("a", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:  # Each line in one write, as several ranks may append.
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
            file.flush()
