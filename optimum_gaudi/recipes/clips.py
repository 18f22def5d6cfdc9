"""The clips that a run trains and evaluates on, and the record of those that it leaves out."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from ..data.corpora.layouts import Omission
from ..data.corpora.layouts.own_outputs import LEFT_OUT
from ..data.corpora.screening import Finding, by_problem, without
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..log import logger

RULES = 2
"""The version of the rules that choose and batch a run's clips. Checkpoints note it, and a resumed run keeps its own.

Version 1 chose checkpoints on the test split, ended CTC clips at 20 s, trained on unknown tokens, forced masks on short
clips, and knew a held-out clip only by its path.
"""
_MOST_UNASKED_SHARE = 0.1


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
    _late: set[int] = field(default_factory=set)
    _unasked_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def everything(self) -> list[Utterance]:
        return self.train + self.evaluation + self.validation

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
        findings, phases = list(findings), {"training": self.train}
        phases |= {"evaluation": self.evaluation, "validation": self.validation} if of_evaluation_too else {}
        for phase, clips in phases.items() if findings and self.rules > 1 else ():
            before = self._unasked_seconds.get(phase, 0.0)
            total = before + _seconds_of(clips)
            lost = self._unasked_seconds[phase] = total - _seconds_of(without(clips, findings))
            if lost > _MOST_UNASKED_SHARE * total:
                raise TooFewClipsError(
                    f"{_as_time(lost)} of the {_as_time(total)} of {phase} audio would be left out, in clips "
                    f"{findings[0].problem}. {remedy}",
                    self.left_out + findings,
                )
        self.leave_out(findings, of_evaluation_too=of_evaluation_too)

    def report(self, folder: Path | None) -> None:
        """Log what was left out, and with a `folder` list it there."""
        for problem, group in by_problem(self.left_out).items():
            clips = [finding.clip for finding in group]
            length = "" if problem == "unreadable" else f", {_as_time(_seconds_of(clips))} in all"
            ids = some_of([clip.id for clip in clips])
            logger.warning("Left out: %d clips %s (%s)%s. %s", len(group), problem, ids, length, group[0].detail)
        if folder is not None:
            (folder / LEFT_OUT).unlink(missing_ok=True)
            if self.left_out or self.omissions:
                _append(folder, chain(map(Finding.as_row, self.left_out), map(_as_row, self.omissions)))
                logger.info("%s lists them all.", folder / LEFT_OUT)

    def report_late(self, folder: Path, clip: Any, problem: str) -> None:
        """For a fault that only decoding shows."""
        if id(clip) not in self._late:
            self._late.add(id(clip))
            logger.warning("%s It is neither trained on nor scored.", problem)
            _append(folder, [Finding(clip, "unreadable", problem).as_row()])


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
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
