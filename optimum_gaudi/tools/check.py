"""What is wrong with a corpus, and how it would be batched."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ..checkpoints import Checkpoint
from ..data.batching.loading import SpeechDataset
from ..data.corpora import screening
from ..data.corpora.corpus import Corpus, ReadOptions
from ..data.corpora.screening import Finding, without
from ..data.text.vocabulary import LabelEncoder, list_characters
from ..data.utterance import Utterance
from ..errors import UsageError, check_at_least
from ..models.frontend import Frontend
from ..recipes import recipe_for
from ..recipes.clips import beyond_the_window, limit_durations, out_of_bounds, screened

_HISTOGRAM_EDGES = (0, 1, 2, 4, 6, 8, 10, 12, 15, 20, 30, 60, 600, float("inf"))


def check(data: Any, model: str | None, options: ReadOptions, split: str | None, flags: Any) -> dict[str, Any]:
    """Decodes every clip once. `flags` are those of `finetune` that decide its buckets. No weight is read."""
    check_at_least(1, flags, "per_device_train_batch_size", "max_graphs")
    if flags.batch_seconds is not None and not 0 < flags.batch_seconds < math.inf:
        raise UsageError(f"--batch_seconds is {flags.batch_seconds}. Give a positive number of seconds.")
    threads = min(os.cpu_count() or 1, 16)
    corpus = Corpus.open(data, options)
    clips, checkpoint = corpus.select(split), None if model is None else Checkpoint(model, token=options.token)
    task = checkpoint.port().recognition_task if checkpoint else "ctc"
    recipe, frontend = recipe_for(task), checkpoint.frontend(checkpoint.config()) if checkpoint else Frontend()

    findings = screening.unreadable(clips, threads)
    screening.refuse_if_mostly_unreadable(clips, findings, share=1)
    readable = without(clips, findings)
    findings += screening.unfit(readable, options.needs)
    usable = without(readable, findings)
    findings += screening.misstated(usable)
    faults, digests = screening.decode_all(usable, frontend.sampling_rate, threads)
    findings += [*faults, *screening.repaired(usable)]
    findings += screening.repeated([clip for clip in usable if id(clip) in digests], lambda clip: digests[id(clip)])
    findings += (Finding(clip, "with an empty transcript") for clip in usable if clip.text == "")
    labels = recipe.draft_labels(checkpoint, [clip.text or "" for clip in usable]) if checkpoint else [()] * len(usable)
    misfits = list(recipe.misfits(usable, labels, frontend)) if checkpoint else []
    findings += [*beyond_the_window(usable, frontend), *misfits]
    unknown = Counter[str]()
    if checkpoint and task == "ctc" and checkpoint.has_vocabulary():
        findings += _outside_the_vocabulary(usable, LabelEncoder(checkpoint.tokenizer()), unknown)

    # From here on, the steps of `finetune`.
    given = {name: getattr(flags, name) for name in ("min_duration_in_seconds", "max_duration_in_seconds")}
    limits = recipe.arguments[1](dataset_name=data, **{name: each for name, each in given.items() if each is not None})
    trained = None if split else corpus.splits_for("train")
    training = [clip for clip in usable if trained is None or clip.split in trained.split("+")]
    held_out = corpus.splits_for("test", "validation") if trained else None
    planned: list[Utterance] = []
    with suppress(UsageError):  # No clip is left.
        chosen = screened(training, corpus.select(held_out) if held_out else [], limits, options)
        limit_durations(chosen, limits, frontend)
        planned = without(chosen.train, misfits)
    labels_of = dict(zip(map(id, usable), labels, strict=True))
    dataset = SpeechDataset(planned, frontend, [labels_of[id(clip)] for clip in planned])
    plan = dataset.plan(
        0 if flags.batch_seconds else flags.per_device_train_batch_size, flags.batch_seconds, flags.max_graphs
    )

    by_split: dict[str, list[float]] = {}
    for clip in readable:
        by_split.setdefault(clip.split or "all", []).append(clip.duration)
    counts, _ = np.histogram([clip.duration for clip in readable], _HISTOGRAM_EDGES)
    return {
        "clips": len(clips),
        "hours": sum(clip.duration for clip in readable) / 3600,
        "splits": {name: {"clips": len(each), "hours": sum(each) / 3600} for name, each in by_split.items()},
        "problems": [finding.as_row() for finding in findings],
        "unknown_characters": dict(unknown.most_common()),
        "histogram": [{"from": low, "clips": int(count)} for low, count in zip(_HISTOGRAM_EDGES, counts, strict=False)],
        "outside_duration_limits": len(list(out_of_bounds(training, limits))),
        "buckets": [
            {"rows": each.shape.rows, "seconds": each.shape.samples / dataset.sampling_rate, "clips": len(each.members)}
            for each in reversed(plan.buckets)
        ],
        "padding": plan.padding,
    }


def _outside_the_vocabulary(clips: Sequence[Utterance], encoder: LabelEncoder, total: Counter[str]) -> list[Finding]:
    findings = []
    for clip in clips:
        if unknown := encoder.coverage([clip.text or ""]).unknown:
            total += unknown
            findings.append(Finding(clip, "with characters outside the vocabulary", f"{list_characters(unknown)}."))
    return findings
