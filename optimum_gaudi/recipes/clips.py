"""Which clips a run trains and evaluates on, and the record of those that it leaves out."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from ..data.audio.blocks import TRUNCATED
from ..data.corpora.corpus import ALL, Corpus, ReadOptions
from ..data.corpora.layouts import Omission
from ..data.corpora.layouts.common import role_of
from ..data.corpora.layouts.own_outputs import LEFT_OUT
from ..data.corpora.screening import (
    MAX_TRAINING_SECONDS,
    Finding,
    by_problem,
    leaks,
    misstated,
    refuse_if_mostly_unreadable,
    repaired,
    unfit,
    unreadable,
    without,
)
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..log import logger
from ..models.frontend import Frontend
from .arguments import CorpusArguments, TranscribedCorpusArguments


class NoClipLeftError(UsageError):
    def __init__(self, findings: list[Finding]) -> None:
        reasons = "; ".join(f"{len(group)} are {problem}" for problem, group in by_problem(findings).items())
        super().__init__(f"No clip is left: {reasons}. Change the limits or the corpus.")
        self.findings = findings


@dataclass
class Clips:
    train: list[Utterance]
    evaluation: list[Utterance]
    left_out: list[Finding] = field(default_factory=list)
    omissions: list[Omission] = field(default_factory=list)
    """What the corpus holds in no split."""
    _late: set[int] = field(default_factory=set)

    def leave_out(self, findings: Iterable[Finding], *, of_evaluation_too: bool = False) -> None:
        findings, had_training = list(findings), bool(self.train)
        self.left_out += findings
        self.train = without(self.train, findings)
        self.evaluation = without(self.evaluation, findings) if of_evaluation_too else self.evaluation
        if not self.train and (had_training or not self.evaluation):
            raise NoClipLeftError(self.left_out)

    def report(self, folder: Path | None) -> None:
        """Log what was left out, and with a `folder` list it there."""
        for problem, group in by_problem(self.left_out).items():
            ids = some_of([finding.clip.id for finding in group])
            logger.warning("Left out: %d clips %s (%s). %s", len(group), problem, ids, group[0].detail)
        if folder is not None:
            (folder / LEFT_OUT).unlink(missing_ok=True)
            if self.left_out or self.omissions:
                _append(folder, chain(map(Finding.as_row, self.left_out), map(_as_row, self.omissions)))
                logger.info("%s lists them all.", folder / LEFT_OUT)

    def report_late(self, folder: Path, clip: Any, problem: str) -> None:
        """For a fault that only decoding shows."""
        if id(clip) not in self._late:
            self._late.add(id(clip))
            logger.warning("%s It is not trained on, and is scored as silence.", problem)
            _append(folder, [Finding(clip, "unreadable", problem).as_row()])


def select_clips(
    corpus: Corpus,
    data: CorpusArguments,
    options: ReadOptions,
    args: Any,
    held_out: Sequence[str] = ("test", "validation"),
    may_lack_held_out: bool = False,
) -> Clips:
    """The clips that pass the checks on manifest and headers.

    When neither phase is asked for, the run trains, and evaluates if the corpus has a split for it.
    """
    # An evaluation schedule sets do_eval, but it does not mean "evaluate only".
    do_train, do_eval = args.do_train or args.eval_strategy != "no", args.do_eval
    is_decided = data.train_split_name is not None or data.eval_split_name is not None
    flags = None if is_decided else "--eval_split_name {} or --train_split_name all"
    train_split = _local_names(data.train_split_name, corpus, data) or corpus.splits_for("train", or_else=flags)
    eval_split = _local_names(data.eval_split_name, corpus, data)
    if train_split is None and eval_split is not None:  # Then folders such as Anna and Bob are what is left.
        rest = [split for split in corpus.splits if split not in (corpus.splits_in(eval_split) or ())]
        train_split = "+".join(rest) if rest and not any(map(role_of, rest)) else None

    train: list[Utterance] = []
    if do_train or not do_eval:
        if train_split is None and (len(corpus.splits) > 1 or _is_a_test_set_inside(corpus)):
            raise UsageError(
                f"{corpus.name} has no split called train. Choose among {some_of([*corpus.splits, ALL])} "
                "with --train_split_name."
            )
        train = corpus.select(train_split)

    evaluation: list[Utterance] = []
    if do_eval or not do_train:
        eval_split = eval_split or corpus.splits_for(*held_out, apart_from={clip.split for clip in train})
        if eval_split is not None or not train:
            evaluation = corpus.select(eval_split)
        elif do_eval and not may_lack_held_out:
            raise UsageError(
                f"{corpus.name} has no held-out test or validation split. Name one with --eval_split_name, "
                "or drop --do_eval."
            )
    whole = (bool(train) and corpus.splits_in(train_split) is None) or (
        bool(evaluation) and corpus.splits_in(eval_split) is None
    )
    corpus.report(whole)
    if seen := sorted((trained := {clip.split for clip in train}) & {clip.split for clip in evaluation}, key=str):
        logger.warning("The split %s is both trained and evaluated on, so its scores flatter the model.", some_of(seen))
    others = (
        chain(corpus.held_out(trained), (clip for clip in evaluation if clip.split not in trained)) if train else ()
    )
    clips = screened(train[: data.max_train_samples], evaluation[: data.max_eval_samples], others, data, options)
    clips.omissions = corpus.omissions(whole)
    return clips


def _is_a_test_set_inside(corpus: Corpus) -> bool:
    """Whoever names the test set's own folder or file means it."""
    *folders, last = os.path.abspath(corpus.name).lower().split(os.sep)
    tests = (split.lower() for split in corpus.splits if role_of(split) == "test")
    return any(split not in folders and split not in last for split in tests)


def screened(
    train: list[Utterance],
    evaluation: list[Utterance],
    held_out: Iterable[Utterance],
    data: CorpusArguments,
    options: ReadOptions,
) -> Clips:
    clips = Clips(train, evaluation)
    for clip in train + evaluation if data.trust_manifest_durations else ():
        clip.trust_stated_duration()
    for part in (train, evaluation):
        found = unreadable(part, data.preprocessing_num_workers or 1)
        refuse_if_mostly_unreadable(part, found, share=0.51)
        clips.leave_out(found, of_evaluation_too=True)
    clips.leave_out(unfit(clips.train + clips.evaluation, options.needs), of_evaluation_too=True)
    if options.needs == "text":
        clips.leave_out(each for each in repaired(clips.train) if each.clip.is_cut_short and each.problem == TRUNCATED)

    found = list(misstated(clips.train))
    if 2 * len(found) > len(clips.train):
        logger.warning(
            "The manifest's durations are not the files' in seconds, so they are ignored. %s", found[0].detail
        )
    else:
        clips.leave_out(found)
    clips.leave_out(leaks(clips.train, held_out))
    return clips


def limit_durations(clips: Clips, data: TranscribedCorpusArguments, frontend: Frontend) -> None:
    clips.leave_out(beyond_the_window(clips.train + clips.evaluation, frontend), of_evaluation_too=True)
    clips.leave_out(out_of_bounds(clips.train, data))
    too_long = (clip for clip in clips.train + clips.evaluation if clip.duration > MAX_TRAINING_SECONDS)
    problem, remedy = f"longer than {MAX_TRAINING_SECONDS:g} s", "Cut it up, or score it with optimum-gaudi evaluate."
    clips.leave_out((Finding(clip, problem, remedy) for clip in too_long), of_evaluation_too=True)


def beyond_the_window(clips: Sequence[Utterance], frontend: Frontend) -> Iterator[Finding]:
    """Stock cuts their audio short and keeps their whole text."""
    for clip in clips if frontend.has_fixed_window else ():
        if clip.duration > (seconds := frontend.window / frontend.sampling_rate):
            yield Finding(clip, f"longer than Whisper's {seconds:g} s", f"It is {clip.duration:.2f} s.")


def out_of_bounds(clips: Sequence[Utterance], data: Any, longest: float | None = None) -> Iterator[Finding]:
    shortest, longest = data.min_duration_in_seconds, longest or data.max_duration_in_seconds
    for clip in clips:
        if clip.duration > longest:
            yield Finding(clip, f"longer than --max_duration_in_seconds {longest:g}", f"It is {clip.duration:.2f} s.")
        elif clip.duration < shortest:
            yield Finding(clip, f"shorter than --min_duration_in_seconds {shortest:g}", f"It is {clip.duration:.2f} s.")


def _local_names(expression: str | None, corpus: Corpus, data: CorpusArguments) -> str | None:
    """The Hub's LibriSpeech split names as folder names: with config "clean", "train.100" is train-clean-100."""
    if expression is None:
        return None
    names = []
    for name in expression.split("+"):
        part, *rest = name.replace("validation", "dev").split(".")
        config = [data.dataset_config_name] if data.dataset_config_name in ("clean", "other") else []
        folder = "-".join([part, *config, *rest])
        names.append(folder if name not in corpus.splits and folder in corpus.splits else name)
    return "+".join(names)


def _as_row(omission: Omission) -> dict[str, str | None]:
    audio = omission.name if omission.kind == "audio" else None
    return {"id": None, "audio": audio, "split": None, "problem": omission.reason, "detail": omission.name}


def _append(folder: Path, rows: Iterable[dict[str, str | None]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LEFT_OUT).open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
