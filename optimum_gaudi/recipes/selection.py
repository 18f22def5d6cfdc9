"""Which splits a run trains, validates and is scored on, and the checks that their clips must pass."""

import os
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from ..data.audio.blocks import TRUNCATED
from ..data.corpora.corpus import ALL, Corpus, ReadOptions
from ..data.corpora.layouts.common import role_of
from ..data.corpora.leaks import leaks
from ..data.corpora.screening import misstated, refuse_if_mostly_unreadable, repaired, unfit, unreadable
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..log import logger
from .arguments import CorpusArguments
from .clips import Clips


def select_clips(
    corpus: Corpus,
    data: CorpusArguments,
    options: ReadOptions,
    args: Any,
    rules: int,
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
    trained, scored = ({clip.split for clip in part} for part in (train, evaluation))
    clips = Clips(train, evaluation, rules=rules, evaluation_split=_name_of(evaluation))
    if seen := sorted(trained & scored, key=str):
        if trained != scored and rules > 1:
            raise UsageError(
                f"The split {some_of(seen)} would be both trained and evaluated on. Take it out of --train_split_name."
            )
        clips.evaluation_split = f"{clips.evaluation_split}, which was trained on"
    clips.validation_split = clips.evaluation_split
    if train and evaluation and args.eval_strategy != "no" and data.eval_split_name is None and rules > 1:
        _set_validation(clips, corpus, args)
    others = (clip for clip in evaluation + clips.validation if clip.split not in trained)
    screen(clips, chain(corpus.held_out(trained), others) if train else (), data, options)
    clips.omissions = corpus.omissions(whole)
    return clips


def _set_validation(clips: Clips, corpus: Corpus, args: Any) -> None:
    """Keep the test split for the final score."""
    if not any(role_of(split) == "test" for split in {clip.split for clip in clips.evaluation}):
        return
    if split := corpus.splits_for("validation", apart_from={clip.split for clip in clips.train}):
        clips.validation = corpus.select(split)
        clips.validation_split = _name_of(clips.validation)
    elif args.follows_evaluation:
        raise UsageError(
            f"This run would be steered by its scores on {clips.evaluation_split}, which would then flatter it, as "
            f"{corpus.name} holds out no validation split. Add one, or ask for that with --eval_split_name "
            f"{clips.evaluation_split}."
        )


def _name_of(clips: Sequence[Utterance]) -> str:
    return "+".join(sorted({clip.split or ALL for clip in clips}))


def _is_a_test_set_inside(corpus: Corpus) -> bool:
    """Whoever names the test set's own folder or file means it."""
    *folders, last = os.path.abspath(corpus.name).lower().split(os.sep)
    tests = (split.lower() for split in corpus.splits if role_of(split) == "test")
    return any(split not in folders and split not in last for split in tests)


def screen(clips: Clips, held_out: Iterable[Utterance], data: CorpusArguments, options: ReadOptions) -> None:
    clips.train = clips.train[: data.max_train_samples]
    clips.evaluation, clips.validation = (
        part[: data.max_eval_samples] for part in (clips.evaluation, clips.validation)
    )
    for clip in clips.everything if data.trust_manifest_durations else ():
        clip.trust_stated_duration()
    for part in (clips.train, clips.evaluation, clips.validation):
        found = unreadable(part, data.preprocessing_num_workers)
        refuse_if_mostly_unreadable(part, found, share=0.51)
        clips.leave_out(found, of_evaluation_too=True)
    clips.leave_out(unfit(clips.everything, options.needs), of_evaluation_too=True)
    if options.needs == "text":
        clips.leave_out(each for each in repaired(clips.train) if each.clip.is_cut_short and each.problem == TRUNCATED)

    found = list(misstated(clips.train))
    if 2 * len(found) > len(clips.train):
        logger.warning(
            "The manifest's durations are not the files' in seconds, so they are ignored. %s", found[0].detail
        )
    else:
        clips.leave_out(found)
    is_current = clips.rules > 1
    clips.leave_out(leaks(clips.train, held_out, is_current, is_current and not data.trust_manifest_durations))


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
