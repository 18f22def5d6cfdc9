"""`evaluate`: a job per model that collects each clip's result, and the report of those."""

import csv
import io
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoints.identity import digest_of_all
from ..data.corpora.corpus import ALL, Corpus, ReadOptions
from ..data.corpora.inputs import tell_namesakes_apart
from ..data.corpora.screening import Finding, without
from ..data.utterance import Utterance
from ..errors import UsageError
from ..files import encoded
from ..inference.loading import Model
from ..inference.options import refuse_unknown
from ..inference.transcriber import Transcriber
from ..log import logger
from .accuracy import Accuracy
from .commands import Place, model_of, path_of
from .crew import Crew
from .destinations import locked
from .driver import Job, drive
from .error_rates import ErrorRates
from .formats import as_line
from .journal import Journal
from .outputs import Collected

_SUFFIXES = (".csv", ".jsonl")


def evaluate(
    models: Sequence[str | os.PathLike[str] | Transcriber],
    data: Any,
    output: Place = None,
    split: str | None = None,
    normalization: str | None = None,
    worst: int = 5,
    tune_lm: bool = False,
    overwrite: bool = False,
    crew: Crew | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """The scores on the test split, else validation, else all. With `tune_lm` the validation split comes first."""
    if not models:
        raise UsageError("The list of models is empty. Give at least one.")
    if worst < 0:
        raise UsageError(f"--worst is {worst}. Set it to 0 or more.")
    if (path := path_of(output)) and (path.suffix.lower() not in _SUFFIXES or path.is_dir()):
        raise UsageError(f"--output is {path}. Name a file that ends in {' or '.join(_SUFFIXES)}.")
    reading = ReadOptions.of_flags(flags, "text")
    chosen = [_chosen(each, dict(flags)) for each in models]
    is_classifier = any(isinstance(each, Model) and each.checkpoint.task() == "classification" for each in chosen)
    scoring = (Accuracy if is_classifier else ErrorRates)(chosen, reading, normalization, tune_lm)
    with ExitStack() as stack:
        journal = stack.enter_context(locked(path.parent, path.name, path)) if path else None
        clips, split = _clips_to_score(data, replace(reading, needs=scoring.jobs[0].needs), split, tune_lm)
        scoring.prepare(clips)
        own = {"split": split, "channel": reading.channel, "set of clips": digest_of_all([ascii(c.id) for c in clips])}
        journals = [_journal(journal, number, job, own, clips, overwrite) for number, job in enumerate(scoring.jobs)]
        if path and journals[0]:
            journals[0].claim(path)
        # Emissions are too large for a journal, so tuning starts afresh.
        outputs = [Collected(clips, None if tune_lm else each, path, scoring.summarize) for each in journals]
        outcomes, failures = [], list[Finding]()
        for job, collected in zip(scoring.jobs, outputs, strict=True):
            outcomes.append(drive(job, collected, crew, failures))
            failures += outcomes[-1].failures
        if not (scored := without(clips, failures)):
            raise UsageError(f"No clip could be scored. {failures[0].detail}")
        shared = {"split": split, "failed": [finding.as_row() for finding in failures]}
        report, rows = scoring.report(scored, list(zip(outputs, outcomes, strict=True)), shared, worst)
        if path and journals[0]:
            if tune_lm:
                journals[0].start()
            text = "".join(map(as_line, rows)) if path.suffix.lower() == ".jsonl" else _as_csv(rows)
            journals[0].publish(path, encoded(text))
    return report


def _chosen(model: Any, flags: dict[str, Any]) -> Any:
    """A `Model` to load, or the pipeline of a `Transcriber`."""
    chosen = model._with(flags, None) if isinstance(model, Transcriber) else model_of(model, flags)
    refuse_unknown(flags, "evaluate")
    return chosen


def _clips_to_score(data: Any, options: ReadOptions, split: str | None, tunes: bool) -> tuple[list[Utterance], str]:
    corpus = Corpus.open(data, options)
    if tunes and split is None and corpus.splits_for("test") and not corpus.splits_for("validation"):
        raise UsageError(f"{corpus.name} has no validation split to tune on. Name another with --split.")
    split = split or corpus.splits_for(*([] if tunes else ["test"]), "validation", or_else="--split {} or --split all")
    tell_namesakes_apart(clips := corpus.select(split))
    corpus.report(whole=(is_whole := corpus.splits_in(split) is None))
    logger.info("Scoring %d clips of %s.", len(clips), "the whole corpus" if is_whole else f"the split {split}")
    return clips, ALL if is_whole else str(split)


def _journal(first: Path | None, number: int, job: Job, own: Any, clips: Any, overwrite: bool) -> Journal | None:
    """Each model has its own."""
    if first is None:
        return None
    if job.settings is None:
        raise UsageError("An output is kept with the digest of its model's files. Pass the model's folder or name.")
    path = first.with_suffix(f".{number + 1}.journal") if number else first
    return Journal(path, job.settings.including(**own), clips, overwrite)


def _as_csv(rows: Sequence[dict[str, Any]]) -> str:
    """For spreadsheets: marked as UTF-8, and with an apostrophe before any text that would run as a formula."""
    writer = csv.writer(file := io.StringIO())
    writer.writerow(rows[0])
    for row in rows:
        cells = (row | {"warnings": " ".join(row["warnings"])}).values()
        writer.writerow(f"'{c}" if isinstance(c, str) and c.lstrip().startswith(tuple("=+-@")) else c for c in cells)
    return f"\ufeff{file.getvalue()}"
