"""The one driver behind `transcribe`, `evaluate`, `filter`, `align`, `classify` and `embed`."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from tqdm.auto import tqdm

from ..data.audio.decoders import AudioError
from ..data.corpora.screening import Finding, refuse_if_mostly_unreadable, unreadable, without
from ..data.utterance import Utterance
from ..errors import UsageError, first_line, some_of
from ..inference.engine.request import Usage
from ..inference.loading import Model
from ..inference.options import RunOptions
from ..inference.pipelines.base import Pipeline
from ..inference.pipelines.sources import Then
from ..log import logger
from ..workers.cores import default_workers
from .outputs import Output
from .settings import Settings
from .writer import Writer

_HEADERS_PER_WORKER = 64
_NAMES = {"text": "transcript", "label": "label"}


@dataclass(frozen=True)
class Job:
    model_name: str
    load: Callable[[Mapping[str, Any]], Pipeline[Any]]
    """It is given the options that a resumed job keeps from its journal. Dask's workers get it pickled."""
    needs: Literal["text", "label"] | None = None
    """What each clip must have."""
    settings: Settings | None = None
    """None for a model that is loaded already, whose work no journal can vouch for."""
    run: RunOptions = field(default_factory=RunOptions)

    @classmethod
    def of(cls, model: Model, kind: str, load: Callable[[Model], Any], needs: Any, **own: Any) -> "Job":
        """`own` is what changes a result beside the model and its options, starting with the name of the `job`."""
        options = model.located_options(kind).resolved(kind)
        settings = Settings.of(model, options, kind, needs == "text", own)
        model = replace(model, options=replace(options, lm=model.options.lm))
        return cls(model.checkpoint.name, partial(_load, model, load), needs, settings, model.run)


def _load(model: Model, load: Callable[[Model], Any], kept: Mapping[str, Any]) -> Any:
    return load(replace(model, options=replace(model.options, **kept)))


@dataclass
class Outcome:
    """Of one run of a job."""

    failures: list[Finding] = field(default_factory=list)
    written: int = 0
    audio_seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)
    """Also those of the results that an earlier run wrote."""
    speed: dict[str, Any] = field(default_factory=lambda: dict.fromkeys(["rtfx", "padding", "shapes", "busy_slots"]))

    def fail(self, finding: Finding) -> None:
        logger.error("%s", finding.detail)
        self.failures.append(finding)


class Run(Protocol):
    """Where a job's results come from."""

    pipeline: Any
    usage: Usage
    seconds: float
    """After `results`: the time that they took, without loading and warm-up."""

    def results(self, clips: Sequence[Utterance], then: Then) -> Generator[Any, None, None]:
        """For each clip, its AudioError or what `then` makes of its result."""


class ModelRun:
    def __init__(self, pipeline: Pipeline[Any]) -> None:
        self.pipeline, self.usage, self.seconds = pipeline, Usage(), 0.0

    def results(self, clips: Iterable[Utterance], then: Then) -> Generator[Any, None, None]:
        with self.pipeline.runner.exclusive():
            yield from self.pipeline.run(clips, then)
            self.usage = self.pipeline.batcher.usage
            self.seconds = time.perf_counter() - self.usage.started
        logger.info("The device waited %.1f s of %.1f s for audio.", self.usage.waited, self.seconds)


def drive(job: Job, output: Output, stored: Run | None = None, failed: Sequence[Finding] = ()) -> Outcome:
    """Writes what `output` lacks, in input order. A bad clip is reported, and the rest go on.

    With `stored` results no model runs. The clips that have `failed` for an earlier job are passed over.
    """
    outcome, clips = Outcome(warnings=output.earlier_warnings()), without(output.todo, failed)
    if (finished := len(output.clips) - len(output.todo) - len(output.spared)) > 0:
        logger.info("Skipping %d of %d clips, which %s already holds.", finished, len(output.clips), output.place)
    if outcome.warnings:
        logger.warning("Warnings on those: %d, such as: %s", len(outcome.warnings), outcome.warnings[0])
    if stored is None:
        clips = _screened(clips, job, outcome, is_all=len(clips) == len(output.clips))
    run = (stored or ModelRun(job.load(output.kept_options))) if clips else None
    try:
        output.start(run and run.pipeline)
        try:
            if run is not None:
                _write_all(clips, run, output, outcome)
        except (KeyboardInterrupt, UsageError):
            output.end(is_finished=False)
            if output.place:
                logger.info("Stopped after %d clips. The same command goes on from there.", outcome.written)
            raise
        output.end(is_finished=True)
    except OSError as error:
        if output.place is None:
            raise
        raise UsageError(
            f"Cannot write {output.place} ({first_line(error)}). Run the command again to go on."
        ) from error
    if output.place and outcome.written:
        logger.info("Done with %d clips, %.1f min, for %s.", outcome.written, outcome.audio_seconds / 60, output.place)
    if output.spared:
        logger.error(
            "Not replaced, though the audio or the model has changed: %s. That may have been edited. "
            "Move it away or delete it, or add --overwrite to write everything anew.",
            some_of(output.spared),
        )
    if outcome.failures:
        logger.error("%d of %d clips got no result.", len(outcome.failures), len(output.clips))
    return outcome


def _screened(clips: list[Utterance], job: Job, outcome: Outcome, is_all: bool) -> list[Utterance]:
    """Reads every header, so that a mistake shows before the model is loaded."""
    needs, workers = job.needs, job.run.workers
    found = unreadable(
        clips, min(default_workers(), math.ceil((len(clips) - 1) / _HEADERS_PER_WORKER)) if workers is None else workers
    )
    if is_all:
        refuse_if_mostly_unreadable(clips, found, share=1)
    for clip in without(clips, found):
        found += filter(None, [lacking(clip, needs)])
    for finding in found:
        outcome.fail(finding)
    return without(clips, found)


def lacking(clip: Utterance, needs: str | None) -> Finding | None:
    if needs and getattr(clip, needs) is None:
        return Finding(clip, f"without a {needs}", f"{clip.audio} has no {_NAMES[needs]}. Add one.")
    return None


class _Prepared(NamedTuple):
    """What is left of a result once a worker has prepared it for the output."""

    content: Any
    duration: float
    warnings: Sequence[str]
    skipped: float
    has_text: bool


def _prepare(output: Output, clip: Utterance, result: Any) -> _Prepared:
    skipped, has_text = getattr(result, "skipped", 0.0), bool(getattr(result, "text", ""))
    return _Prepared(output.prepare(clip, result), result.duration, result.warnings, skipped, has_text)


def _write_all(clips: Sequence[Utterance], run: Run, output: Output, outcome: Outcome) -> None:
    skipped, silent = 0.0, []
    with (
        tqdm(total=len(clips), unit="clip", leave=False, disable=None) as bar,
        Writer(output) as writer,
        closing(run.results(clips, partial(_prepare, output))) as results,
    ):
        for clip, result in zip(clips, results, strict=True):
            bar.update()
            if isinstance(result, AudioError):
                outcome.fail(Finding(clip, getattr(result, "problem", "unreadable"), str(result)))
                continue
            writer.put(clip, result.content)
            outcome.written, outcome.audio_seconds = outcome.written + 1, outcome.audio_seconds + result.duration
            outcome.warnings += result.warnings
            skipped += result.skipped
            silent += [clip.id] if result.skipped and not result.has_text else []
    if writer.waited:
        logger.info("The job waited %.1f s for its output to be written.", writer.waited)
    if skipped:
        logger.info("%.1f s of %.1f s held no speech, and were skipped.", skipped, outcome.audio_seconds)
    if silent:
        remedy = "add --no_vad, and for Whisper --temperature 0"
        logger.warning("No speech was found in %s. If there is some, %s.", some_of(silent), remedy)
    usage, counts = run.usage, run.usage.counts
    outcome.speed = {
        "rtfx": outcome.audio_seconds / run.seconds if run.seconds else None,
        "padding": 1 - usage.real_samples / usage.samples if usage.samples else 0.0,
        "shapes": len(usage.shapes),
        "busy_slots": counts.busy_slot_steps / counts.slot_steps if counts.reads and counts.slot_steps else None,
    }
