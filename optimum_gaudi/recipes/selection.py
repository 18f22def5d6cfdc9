"""Which splits a run trains, validates and is scored on, and the checks that their clips must pass."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import chain, groupby, islice
from typing import Any

from ..data.audio.blocks import TRUNCATED
from ..data.corpora.corpus import ALL, Corpus, ReadOptions
from ..data.corpora.holdout import Holdout
from ..data.corpora.layouts.common import role_of
from ..data.corpora.leaks import leaks
from ..data.corpora.screening import Finding, misstated, refuse_if_mostly_unreadable, repaired, unfit, unreadable
from ..data.utterance import Utterance
from ..errors import UsageError, some_of
from ..log import logger
from .arguments import CorpusArguments
from .clips import Clips


def select_clips(
    corpora: Mapping[str, Corpus],
    data: CorpusArguments,
    options: ReadOptions,
    args: Any,
    rules: int,
    held_out: Sequence[str] = ("test", "validation"),
    may_lack_held_out: bool = False,
    only_if_none: bool = False,
) -> Clips:
    """The clips that pass the checks on manifest and headers. Of a streamed corpus's training clips, a sample.

    When neither phase is asked for, the run trains, and evaluates if a corpus has a split for it. With `only_if_none`,
    nothing more is held out of a corpus that has one.
    """
    parts = {name: _Choice(corpus, data, args, rules) for name, corpus in corpora.items()}
    if len(parts) > 1:
        _share_out_splits(list(parts.values()), data)
    for part in parts.values():
        part.choose(held_out, only_if_none)
    names = some_of([corpus.name for corpus in corpora.values()])
    if args.do_eval and not may_lack_held_out and not any(part.evaluation for part in parts.values()):
        raise UsageError(
            f"{names} has no held-out test or validation split. Hold one out with --validation_split_percentage, "
            "name one with --eval_split_name, or drop --do_eval."
        )
    clips, apart = _joined(parts, rules), chain(*(part.apart() for part in parts.values()))
    if args.follows_evaluation and any(part.lacks_validation for part in parts.values()) and not clips.validation:
        raise UsageError(
            f"This run would be steered by its scores on {clips.evaluation_split}, which would then flatter it, as "
            f"{names} holds out no validation split. Add one with --validation_split_percentage, or ask for that with "
            f"--eval_split_name {clips.evaluation_split}."
        )
    screen(clips, apart, data, options)
    clips.omissions = [each for part in parts.values() for each in part.corpus.omissions(part.is_whole)]
    return clips


class _Choice:
    """The splits of one corpus."""

    def __init__(self, corpus: Corpus, data: CorpusArguments, args: Any, rules: int) -> None:
        self.corpus, self._data, self._args, self._rules = corpus, data, args, rules
        self.train_split = _local_names(data.train_split_name, corpus, data)
        self.eval_split = _local_names(data.eval_split_name, corpus, data)
        self.train, self.evaluation, self.validation, self._held = (list[Utterance]() for _ in range(4))
        self.evaluation_name = self.validation_name = ""
        self.lacks_validation = False

    def choose(self, held_out: Sequence[str], only_if_none: bool) -> None:
        corpus, args, is_named = self.corpus, self._args, self.eval_split is not None
        self._select(held_out)
        trained, scored = ({clip.split for clip in part} for part in (self.train, self.evaluation))
        self.evaluation, self.evaluation_name = corpus.whole(self.evaluation), _name_of(self.evaluation)
        if seen := sorted(trained & scored, key=str):
            if trained != scored and self._rules > 1:
                raise UsageError(
                    f"The split {some_of(seen)} would be both trained and evaluated on. "
                    "Take it out of --train_split_name."
                )
            self.evaluation_name += ", which was trained on"
        validates = bool(self.train) and args.eval_strategy != "no" and not is_named and self._rules > 1
        if validates and any(role_of(split) == "test" for split in scored):  # Keep that for the final score.
            split = corpus.splits_for("validation", apart_from=trained)
            self.validation = corpus.whole(corpus.select(split)) if split else []
            self.validation_name, self.lacks_validation = _name_of(self.validation), not split
        if self.train and (percentage := self._data.validation_split_percentage):
            if not self.evaluation or (self.lacks_validation and not only_if_none):
                self._hold_out(percentage / 100)
            elif not only_if_none:
                logger.info("%s has a split for that, so --validation_split_percentage takes nothing.", corpus.name)

    def apart(self) -> Iterator[Utterance]:
        """The clips whose audio may not be trained on."""
        trained = {clip.split for clip in self.train}
        others = (clip for clip in self.evaluation + self.validation if clip.split not in trained)
        return chain(self.corpus.held_out(trained), others, self._held) if self.train else iter(())

    def _select(self, held_out: Sequence[str]) -> None:
        # An evaluation schedule sets do_eval, but it does not mean "evaluate only".
        corpus, do_train, do_eval = (
            self.corpus,
            self._args.do_train or self._args.eval_strategy != "no",
            self._args.do_eval,
        )
        is_decided = self.train_split is not None or self.eval_split is not None
        flags = None if is_decided else "--eval_split_name {} or --train_split_name all"
        train_split, eval_split = self.train_split or corpus.splits_for("train", or_else=flags), self.eval_split
        if train_split is None and eval_split is not None:  # Then folders such as Anna and Bob are what is left.
            rest = [split for split in corpus.splits if split not in (corpus.splits_in(eval_split) or ())]
            train_split = "+".join(rest) if rest and not any(map(role_of, rest)) else None
        if do_train or not do_eval:
            if train_split is None and (len(corpus.splits) > 1 or _is_a_test_set_inside(corpus)):
                raise UsageError(
                    f"{corpus.name} has no split called train. Choose among {some_of([*corpus.splits, ALL])} "
                    "with --train_split_name."
                )
            self.train = corpus.select(train_split)
        if do_eval or not do_train or self._data.validation_split_percentage:
            eval_split = eval_split or corpus.splits_for(*held_out, apart_from={clip.split for clip in self.train})
            if eval_split is not None or not self.train:
                self.evaluation = corpus.select(eval_split)
        chosen = (self.train, train_split), (self.evaluation, eval_split)
        self.is_whole = any(clips and corpus.splits_in(split) is None for clips, split in chosen)
        corpus.report(self.is_whole)

    def _hold_out(self, share: float) -> None:
        if (holdout := Holdout.of(self.train, share)) is None:
            return
        self._held, before = self.corpus.hold_out(self.train, holdout), len(self.train)
        self.train, name = [clip for clip in self.train if not holdout(clip)], f"of held-out {holdout.groups}"
        taken = 100 * (1 - len(self.train) / before)
        logger.info("Held out of %s: whole %s, with %.1f%% of its clips.", self.corpus.name, holdout.groups, taken)
        if self.evaluation:
            self.validation, self.validation_name, self.lacks_validation = self._held, name, False
        else:
            self.evaluation, self.evaluation_name = self._held, name


def _share_out_splits(parts: Sequence[_Choice], data: CorpusArguments) -> None:
    """Each corpus takes those of the named splits that it has, and without any its own."""
    for flag in ("train_split", "eval_split"):
        named = [(getattr(part, flag) or "").split("+") for part in parts]
        found = [[name for name in own if part.corpus.has_split(name)] for part, own in zip(parts, named, strict=True)]
        for index, name in enumerate(named[0] if getattr(data, f"{flag}_name") else ()):
            if not any(names[index] in own for names, own in zip(named, found, strict=True)):
                raise UsageError(f"None of the corpora has a split {name!r}. Correct --{flag}_name.")
        for part, own in zip(parts, found, strict=True):
            setattr(part, flag, "+".join(own) or None)


def _joined(parts: Mapping[str, _Choice], rules: int) -> Clips:
    """Once any corpus keeps its test split for the end, each is validated on what else it holds out."""
    has_validation, phases = any(part.validation for part in parts.values()), [list[Utterance]() for _ in range(3)]
    names: tuple[dict[str, str], dict[str, str]] = {}, {}
    for name, part in parts.items():
        if has_validation and not (part.validation or part.lacks_validation):
            part.validation, part.validation_name = list(map(copy, part.evaluation)), part.evaluation_name
        own = part.train, part.evaluation, part.validation
        for clips, phase in zip(own, phases, strict=True):
            phase += clips
        for clip in chain(*own) if len(parts) > 1 else part.train if part.corpus.is_streamed else ():
            clip.corpus = name
        for found, split in zip(names, (part.evaluation_name, part.validation_name), strict=True):
            found |= {name: split} if split else {}
    final, during = (", ".join(f"{x} of {name}" if len(parts) > 1 else x for name, x in own.items()) for own in names)
    samples = {name: part.train for name, part in parts.items() if part.corpus.is_streamed and part.train}
    unusual = {id(x) for own in samples.values() for x in own}
    unusual -= {id(x) for name, own in samples.items() for x in parts[name].corpus.sampled(own)}
    return Clips(phases[0], phases[1], phases[2], rules, final, during or final, samples=samples, unusual=unusual)


def _name_of(clips: Sequence[Utterance]) -> str:
    return "+".join(sorted({clip.split or ALL for clip in clips}))


def _is_a_test_set_inside(corpus: Corpus) -> bool:
    """Whoever names the test set's own folder or file means it."""
    *folders, last = os.path.abspath(corpus.name).lower().split(os.sep)
    tests = (split.lower() for split in corpus.splits if role_of(split) == "test")
    return any(split not in folders and split not in last for split in tests)


def screen(clips: Clips, held_out: Iterable[Utterance], data: CorpusArguments, options: ReadOptions) -> None:
    clips.train = _first(clips.train, data.max_train_samples)
    clips.evaluation, clips.validation = (
        _first(x, data.max_eval_samples) for x in (clips.evaluation, clips.validation)
    )
    for clip in clips.everything if data.trust_manifest_durations else ():
        clip.trust_stated_duration()
    for part in (clips.train, clips.evaluation, clips.validation):
        found = unreadable(part, data.preprocessing_num_workers)
        refuse_if_mostly_unreadable(part, found, share=0.51)
        clips.leave_out(found, of_evaluation_too=True)
    clips.leave_out(unfit(clips.everything, options.needs), of_evaluation_too=True)
    if options.needs == "text":
        clips.leave_out(cut_short(clips.train))

    found = list(misstated(clips.train))
    if 2 * len(found) > len(clips.train):
        logger.warning(
            "The manifest's durations are not the files' in seconds, so they are ignored. %s", found[0].detail
        )
    else:
        clips.leave_out(found)
    is_current, clips.held_out = clips.rules > 1, list(held_out) if clips.samples else []
    listed = [clip for clip in clips.train if clip.corpus not in clips.samples]
    copies = is_current and not data.trust_manifest_durations
    clips.leave_out(leaks(listed, clips.held_out or held_out, is_current, copies))


def cut_short(clips: Iterable[Utterance]) -> Iterator[Finding]:
    return (each for each in repaired(clips) if each.clip.is_cut_short and each.problem == TRUNCATED)


def _first(clips: list[Utterance], count: int | None) -> list[Utterance]:
    """Of each corpus."""
    return [clip for _, own in groupby(clips, lambda clip: clip.corpus) for clip in islice(own, count)]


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
