"""Scoring a classifier against a corpus's labels."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...checkpoints import Checkpoint
from ...data.corpora.corpus import ReadOptions
from ...errors import UsageError, some_of
from ...log import logger
from .crew import Crew, Model
from .reports import clips_to_score, reserved, speed_of, write_rows


def is_classifier(names: list[str], models: int) -> bool:
    """Whether these name one, which must then be the only one of all `models`."""
    found = [name for name in names if Checkpoint(name).task() == "classification"]
    if found and models > 1:
        raise UsageError(f"{found[0]} is a classifier, and those are scored one at a time. Give one --model.")
    return bool(found)


def evaluate_classifier(
    data: Any,
    model: Model,
    options: ReadOptions,
    *,
    split: str | None = None,
    output: Path | None = None,
    overwrite: bool = False,
    crew: Crew | None = None,
) -> dict[str, Any]:
    with reserved(output, overwrite):
        job, names, split = clips_to_score(data, replace(options, needs="label"), split)
        classes = _classes_of({clip.label or "" for clip in job.clips}, model.name)
        run = (crew or Crew()).share(model, job.clips)
        rows: list[dict[str, Any]] = [
            {"id": names[id(clip)], "audio": str(clip.audio), "duration": result.duration}
            | {"reference": classes[clip.label or ""], "label": label, "score": score}
            for clip, result in job.results(run)
            for label, score in list(result.scores.items())[:1]
        ]
        speed = speed_of(run, job, seconds := sum(row["duration"] for row in rows))
        if output is not None:
            write_rows(output, rows)
    pairs = Counter((row["reference"], row["label"]) for row in rows)
    totals = Counter(row["reference"] for row in rows)
    return {
        "accuracy": sum(pairs[name, name] for name in totals) / len(rows),
        "split": split,
        "clips": len(rows),
        "audio_seconds": seconds,
        "classes": {
            name: {"clips": totals[name], "recall": pairs[name, name] / totals[name]} for name in sorted(totals)
        },
        "confusions": [
            {"reference": reference, "label": label, "clips": count}
            for (reference, label), count in pairs.most_common()
            if reference != label
        ],
        "failed": [finding.as_row() for finding in job.failures],
    } | speed


def _classes_of(labels: set[str], name: str) -> dict[str, str]:
    """Each as the model spells it, where only its letter case differs."""
    known = [str(label) for label in Checkpoint(name).config().id2label.values()]
    by_case = {label.casefold(): label for label in known}
    classes = {label: label if label in known else by_case.get(label.casefold(), label) for label in labels}
    if unknown := sorted(set(classes.values()) - set(known)):
        if len(unknown) == len(set(classes.values())):
            raise UsageError(
                f"The corpus has the labels {some_of(unknown)}, and {name} knows {some_of(known)}. "
                "Rename them, or name another column with --label_column_name."
            )
        logger.warning("%s does not know the labels %s. Their clips count as errors.", name, some_of(unknown))
    return classes
