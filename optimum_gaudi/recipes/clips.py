"""Which clips a run trains and evaluates on, and the record of those that it leaves out."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.audio.parts import TRUNCATED
from ..data.corpora.corpus import Corpus, ReadOptions
from ..data.corpora.screening import (
    MAX_TRAINING_SECONDS,
    Finding,
    by_problem,
    misstated,
    place_of,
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

LEFT_OUT = "left_out.jsonl"


@dataclass
class Clips:
    train: list[Utterance]
    evaluation: list[Utterance]
    left_out: list[Finding] = field(default_factory=list)
    _late: set[int] = field(default_factory=set)

    def leave_out(self, findings: Iterable[Finding], *, of_evaluation_too: bool = False) -> None:
        findings, had_training = list(findings), bool(self.train)
        self.left_out += findings
        self.train = without(self.train, findings)
        self.evaluation = without(self.evaluation, findings) if of_evaluation_too else self.evaluation
        if not self.train and (had_training or not self.evaluation):
            reasons = "; ".join(f"{len(group)} are {problem}" for problem, group in by_problem(self.left_out).items())
            raise UsageError(f"No clip is left: {reasons}. Change the limits or the corpus.")

    def report(self, folder: Path | None) -> None:
        """Log what was left out, and with a `folder` list it there."""
        for problem, group in by_problem(self.left_out).items():
            ids = some_of([finding.clip.id for finding in group])
            logger.warning("Left out: %d clips %s (%s). %s", len(group), problem, ids, group[0].detail)
        if folder is not None:
            (folder / LEFT_OUT).unlink(missing_ok=True)
            if self.left_out:
                _append(folder, self.left_out)
                logger.info("%s lists them all.", folder / LEFT_OUT)

    def report_late(self, folder: Path, clip: Any, problem: str) -> None:
        """For a fault that only decoding shows."""
        if id(clip) not in self._late:
            self._late.add(id(clip))
            logger.warning("%s It is not trained on, and is scored as silence.", problem)
            _append(folder, [Finding(clip, "unreadable", problem)])


def select_clips(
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
    with args.main_process_first(desc="reading the corpus"):  # One download, not one per rank.
        corpus = Corpus.open(data.source, options)
    train_split = _local_names(data.train_split_name, corpus, data) or corpus.splits_for("train")
    eval_split = _local_names(data.eval_split_name, corpus, data)

    train: list[Utterance] = []
    if do_train or not do_eval:
        if train_split is None and len(corpus.splits) > 1:
            raise UsageError(
                f"{corpus.name} has no split called train. Choose among {some_of(corpus.splits)} "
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
    return screened(train[: data.max_train_samples], evaluation[: data.max_eval_samples], data, options)


def screened(train: list[Utterance], evaluation: list[Utterance], data: CorpusArguments, options: ReadOptions) -> Clips:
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
    evaluated = {place_of(clip): clip.split for clip in clips.evaluation}
    leaks = (clip for clip in clips.train if evaluated.get(place_of(clip), clip.split) != clip.split)
    clips.leave_out(Finding(clip, "also in the evaluation split") for clip in leaks)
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


def _append(folder: Path, findings: Iterable[Finding]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LEFT_OUT).open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(finding.as_row(), ensure_ascii=False) + "\n" for finding in findings)
