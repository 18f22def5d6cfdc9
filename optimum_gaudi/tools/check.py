"""What is wrong with a corpus, and how the command that trains on it would batch it."""

import math
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..checkpoints import Checkpoint
from ..data.batching.buckets import BucketPlan
from ..data.corpora import screening
from ..data.corpora.corpus import NoCorpusError, ReadOptions
from ..data.corpora.one_pass import decoded_in_one_pass
from ..data.corpora.screening import Finding, without
from ..data.text.vocabulary import LabelEncoder
from ..data.utterance import Utterance
from ..errors import UsageError, check_at_least
from ..log import logger
from ..models.frontend import Frontend
from ..recipes import recipe_for
from ..recipes.clips import TooFewClipsError
from ..recipes.ctc.model import outside_the_vocabulary
from ..recipes.limits import beyond_the_window
from ..workers.cores import default_workers

_HISTOGRAM_EDGES = (0, 1, 2, 4, 6, 8, 10, 12, 15, 20, 30, 60, 600, float("inf"))
_TASKS = {"train-classifier": "classification", "pretrain": "pretraining"}


def check(flags: Any) -> dict[str, Any]:
    """Decodes every clip once, and reads no weight. Corpus and batch `flags` are those of the training commands."""
    check_at_least(1, flags, "per_device_train_batch_size", "max_graphs")
    if flags.batch_seconds is not None and not 0 < flags.batch_seconds < math.inf:
        raise UsageError(f"--batch_seconds is {flags.batch_seconds}. Give a positive number of seconds.")
    checkpoint = None if flags.model is None else Checkpoint(flags.model)
    needs = {"pretrain": None, "train-classifier": "label"}.get(flags.command_to_check, "text")
    options = ReadOptions.of_flags(dict(vars(flags)), "label" if flags.label_column_name else needs)
    decoded = decoded_in_one_pass(flags.data, options, flags.allowed_stores or (), default_workers())
    flags = SimpleNamespace(**vars(flags) | {"data": decoded.corpus}) if decoded else flags
    command, recipe, clips = _recipe_that_fits(flags, checkpoint)
    corpus, frontend, workers = _corpus_of(recipe), recipe.frontend, default_workers()

    findings = screening.unreadable(clips, workers)
    screening.refuse_if_mostly_unreadable(clips, findings, share=1)
    readable = without(clips, findings)
    findings += screening.unfit(readable, recipe.options.needs)
    usable = without(readable, findings)
    findings += screening.misstated(usable)
    plan, outside = _plan(recipe, checkpoint, flags)  # Before decoding shows more than the command will know.
    if decoded:
        wanted = set(map(id, usable))
        faults, digests = [finding for finding in decoded.findings if id(finding.clip) in wanted], decoded.digests
    else:
        faults, digests = screening.decode_all(usable, frontend.sampling_rate, workers)
    findings += [*faults, *screening.repaired(usable)]
    findings += screening.repeated([clip for clip in usable if id(clip) in digests], lambda clip: digests[id(clip)])
    unknown = Counter[str]()
    if command == "finetune":
        findings += (Finding(clip, "with an empty transcript") for clip in usable if clip.text == "")
        findings += beyond_the_window(usable, frontend)
    if command == "finetune" and checkpoint:
        findings += recipe.misfits(usable, recipe.draft_labels(checkpoint, usable), frontend)
        if not frontend.has_fixed_window and checkpoint.has_vocabulary():
            findings += outside_the_vocabulary(usable, encoder := LabelEncoder(checkpoint.tokenizer()))
            unknown = encoder.coverage((clip.text or "" for clip in usable), (clip.language for clip in usable)).unknown

    by_split: dict[str, list[float]] = {}
    for clip in readable:
        by_split.setdefault(clip.split or "all", []).append(clip.duration)
    counts, _ = np.histogram([clip.duration for clip in readable], _HISTOGRAM_EDGES)
    omissions = corpus.omissions(whole=corpus.splits_in(flags.split or corpus.splits_for("train")) is None)
    return {
        "command": command,
        "layouts": dict(corpus.layouts),
        "passed_over": [omission._asdict() for omission in omissions],
        "clips": len(clips),
        "hours": sum(clip.duration for clip in readable) / 3600,
        "splits": {name: {"clips": len(each), "hours": sum(each) / 3600} for name, each in by_split.items()},
        "classes": dict(Counter(clip.label for clip in usable).most_common()) if command == "train-classifier" else {},
        "problems": [finding.as_row() for finding in findings],
        "unknown_characters": dict(unknown.most_common()),
        "histogram": [{"from": low, "clips": int(count)} for low, count in zip(_HISTOGRAM_EDGES, counts, strict=False)],
        "outside_duration_limits": outside,
        "buckets": [
            {
                "rows": each.shape.rows,
                "seconds": each.shape.samples / frontend.sampling_rate,
                "clips": len(each.members),
            }
            for each in reversed(plan.buckets)
        ],
        "padding": plan.padding,
    }


def _corpus_of(recipe: Any) -> Any:
    return next(iter(recipe.corpora.values()))


def _recipe_that_fits(flags: Any, checkpoint: Checkpoint | None) -> tuple[str, Any, list[Utterance]]:
    """Without --command: a classifier's for a classifier or for a corpus with classes and no text."""
    config = checkpoint.config() if checkpoint else None
    port = checkpoint.port(config) if checkpoint else None

    def attempt(command: str) -> tuple[str, Any, list[Utterance]]:
        task: Any = _TASKS.get(command) or (port.recognition_task if port else "ctc")
        recipe = _unbuilt(recipe_for(task), flags)
        recipe.frontend = checkpoint.frontend(checkpoint.config(task)) if checkpoint else Frontend()
        return command, recipe, _corpus_of(recipe).select(flags.split)

    classifies = port is not None and "classification" in port.tasks and port.has_head(config, "classification")
    if command := flags.command_to_check or ((classifies or flags.label_column_name) and "train-classifier"):
        return attempt(command)
    try:
        return attempt("finetune")
    except UsageError as error:
        with suppress(UsageError):
            found = attempt("train-classifier")
            has_no_text = flags.text_column_name is None and all(clip.text is None for clip in found[2])
            if has_no_text and len({clip.label for clip in found[2]} - {None}) > 1:
                return found
        if isinstance(error, NoCorpusError):
            raise UsageError(f"{error} For audio alone, add --command pretrain.") from error
        raise


def _unbuilt(kind: Any, flags: Any) -> Any:
    """A recipe that can select and batch its clips, with no model and no device."""
    given = vars(flags) | {"dataset_name": flags.data, "train_split_name": flags.split}
    data = kind.arguments[1](
        **{f.name: given[f.name] for f in fields(kind.arguments[1]) if given.get(f.name) is not None}
    )
    model = SimpleNamespace(model_name_or_path=flags.model, config_name="", cache_dir=None)
    phases = {
        "do_train": flags.split is not None,
        "do_eval": False,
        "eval_strategy": "no",
        "resume_from_checkpoint": None,
        "follows_evaluation": False,
    }
    return kind(model, data, SimpleNamespace(**phases, output_dir="", main_process_first=lambda desc: nullcontext()))


def _plan(recipe: Any, checkpoint: Checkpoint | None, flags: Any) -> tuple[BucketPlan, int]:
    """The training buckets by the recipe's own steps, and how many clips its duration flags leave out."""
    train, labels, left_out = [], [], []
    try:
        clips = recipe.select()
        recipe.limit(clips)
        labels_of = dict(zip(map(id, clips.everything), recipe.draft_labels(checkpoint, clips.everything), strict=True))
        if checkpoint:
            recipe.leave_out_misfits(clips, labels_of)
        train, labels, left_out = clips.train, [labels_of[id(clip)] for clip in clips.train], clips.left_out
    except TooFewClipsError as error:
        logger.warning("Training would stop: %s", error)
        labels, left_out = [], error.findings
    except UsageError as error:
        _corpus_of(recipe).report(whole=True)
        logger.warning("Training would stop: %s", error)
    rows = 0 if flags.batch_seconds else flags.per_device_train_batch_size
    plan = recipe.dataset(train, labels).plan(rows, flags.batch_seconds, flags.max_graphs)
    return plan, sum("_duration_in_seconds" in finding.problem for finding in left_out)
