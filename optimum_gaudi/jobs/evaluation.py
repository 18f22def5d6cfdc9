"""`evaluate`: a job per model that collects each clip's result, and the report of those."""

import csv
import io
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..checkpoints.identity import digest_of_all
from ..data.corpora.corpus import ALL, Corpus, ReadOptions
from ..data.corpora.inputs import Inputs
from ..data.corpora.screening import Finding, without
from ..data.utterance import Utterance
from ..errors import UsageError
from ..files import encoded
from ..inference.loading import Model
from ..inference.options import refuse_unknown
from ..inference.transcriber import Transcriber
from ..log import logger
from .accuracy import Accuracy
from .commands import model_of
from .destinations import locked
from .driver import Job, Run, drive
from .error_rates import ErrorRates
from .formats import as_line
from .journal import Journal
from .outputs import Collected
from .shards.spreading import Place, Spread
from .work import Work

_SUFFIXES = (".csv", ".jsonl")


def evaluate(
    models: Sequence[str | os.PathLike[str] | Transcriber],
    data: Any,
    output: Place = None,
    split: str | None = None,
    normalization: str | None = None,
    worst: int = 5,
    tune_lm: bool = False,
    allowed_stores: Sequence[str] | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """The scores on the test split, else validation, else all. With `tune_lm` the validation split comes first."""
    if not models:
        raise UsageError("The list of models is empty. Give at least one.")
    if worst < 0:
        raise UsageError(f"--worst is {worst}. Set it to 0 or more.")
    spread, options = Spread.of(flags), ReadOptions.of_flags(flags, "text")
    chosen = [_chosen(each, dict(flags)) for each in models]
    is_classifier = any(isinstance(each, Model) and each.checkpoint.task() == "classification" for each in chosen)
    jobs, scoring = (Accuracy if is_classifier else ErrorRates).plan(chosen, options, normalization, tune_lm)
    delivery = {"command": "evaluate", "scoring": scoring, "worst": worst, "split": split, "channel": options.channel}
    options = replace(options, needs=jobs[0].needs)
    reading = {"inputs": data, "split": split, "options": options, "allowed_stores": allowed_stores or ()}
    return spread.run(Evaluation(jobs, delivery, reading), output)


class Evaluation(Work):
    @cached_property
    def _scoring(self) -> Any:
        return (Accuracy if self.jobs[0].needs == "label" else ErrorRates)(self.jobs, **self.delivery["scoring"])

    @property
    def needs_one_process(self) -> str | None:
        return "--tune_lm" if self.delivery["scoring"].get("tunes") else None

    def inputs(self) -> Inputs:
        data, split, options, allowed = self.reading.values()

        def choose(corpus: Corpus) -> str | None:
            roles = ["validation"] if self.needs_one_process else ["test", "validation"]
            if split is None and not corpus.splits_for(*roles) and corpus.splits_for("test"):
                raise UsageError(f"{corpus.name} has no validation split to tune on. Name another with --split.")
            return split or corpus.splits_for(*roles, or_else="--split {} or --split all")

        inputs = Inputs(data, choose, options, allowed)
        inputs.split = inputs.split if inputs.clips else split
        self.delivery["split"] = inputs.split or ALL
        return inputs

    def check(self, path: Path | None, is_many: bool = False) -> None:
        if path and (path.suffix.lower() not in _SUFFIXES or path.is_dir()):
            raise UsageError(f"--output is {path}. Name a file that ends in {' or '.join(_SUFFIXES)}.")

    def check_for_shards(self, folder: Path) -> None:
        """Its file is named in the merge."""

    def outputs(self, stack: ExitStack, clips: Sequence[Utterance], path: Path | None, overwrite: bool) -> list[Any]:
        journal = stack.enter_context(locked(path.parent, path.name, path)) if path else None
        self._scoring.prepare(clips)
        own = {name: self.delivery[name] for name in ("split", "channel")}
        own["set of clips"] = digest_of_all([ascii(clip.id) for clip in clips])
        journals = [_journal(journal, number, job, own, clips, overwrite) for number, job in enumerate(self.jobs)]
        if path and journals[0]:
            journals[0].claim(path)
        self._publisher = journals[0]
        # Emissions are too large for a journal, so tuning starts afresh.
        return [Collected(clips, None if self.needs_one_process else each, path, self._summary) for each in journals]

    def deliver(
        self, clips: Sequence[Utterance], path: Path | None, overwrite: bool, stored: Sequence[Run] | None = None
    ) -> dict[str, Any]:
        split, outcomes, failures = self.delivery["split"], [], list[Finding]()
        logger.info("Scoring %d clips of %s.", len(clips), "the whole corpus" if split == ALL else f"the split {split}")
        with ExitStack() as stack:
            outputs = self.outputs(stack, clips, path, overwrite)
            for number, (job, collected) in enumerate(zip(self.jobs, outputs, strict=True)):
                outcomes.append(drive(job, collected, stored[number] if stored else None, failures))
                failures += outcomes[-1].failures
            if not (scored := without(clips, failures)):
                raise UsageError(f"No clip could be scored. {failures[0].detail}")
            shared = {"split": split, "failed": [finding.as_row() for finding in failures]}
            runs = list(zip(outputs, outcomes, strict=True))
            report, rows = self._scoring.report(scored, runs, shared, self.delivery["worst"])
            if path and self._publisher:
                if self.needs_one_process:
                    self._publisher.start()
                text = "".join(map(as_line, rows)) if path.suffix.lower() == ".jsonl" else _as_csv(rows)
                self._publisher.publish(path, encoded(text))
        return report

    def encoded(self, pipeline: Any, clip: Utterance, result: Any) -> Any:
        return self._scoring.summarize(pipeline, clip, result)

    def decoded(self, row: Any) -> Any:
        return SimpleNamespace(**row)

    def _summary(self, pipeline: Any, clip: Utterance, result: Any) -> Any:
        return vars(result) if pipeline is None else self.encoded(pipeline, clip, result)


def _chosen(model: Any, flags: dict[str, Any]) -> Any:
    """A `Model` to load, or the pipeline of a `Transcriber`."""
    chosen = model._with(flags, None) if isinstance(model, Transcriber) else model_of(model, flags)
    refuse_unknown(flags, "evaluate")
    return chosen


def _journal(first: Path | None, number: int, job: Job, own: Any, clips: Any, overwrite: bool) -> Journal | None:
    """Each model has its own."""
    if first is None or job.settings is None:
        return None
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
