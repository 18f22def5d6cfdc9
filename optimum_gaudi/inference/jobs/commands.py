"""A job from its inputs to its output: what `transcribe`, `classify` and `embed` share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from ...data.corpora.corpus import ReadOptions
from ...data.corpora.inputs import each_channel, gather_inputs
from ...data.utterance import Utterance
from ...errors import UsageError, first_line, some_of
from ...log import logger
from ..engine import Engine
from ..options import UNGUARDED
from ..transcriber import Transcriber
from ..transcript import Transcript
from .crew import Crew, Model
from .job import Job
from .output import Output

OpenOutput = Callable[[Sequence[Utterance], Mapping[str, Any]], AbstractContextManager[Output]]
"""For these clips and settings."""


def transcribing(name: Any, **keywords: Any) -> Engine[Transcript]:
    return Transcriber.from_pretrained(name, **keywords)._engine


def run_job(
    inputs: Sequence[str],
    model: Model,
    options: ReadOptions,
    settings: Mapping[str, Any],
    open_output: OpenOutput,
    *,
    output: Path | None,
    verb: str,
    split: str | None = None,
    by_channel: bool = False,
    crew: Crew | None = None,
) -> int:
    """Write results in input order. Returns how many clips got none, or could not be `verb`.

    Work that `output` already holds is skipped, provided that it was done with the same model and `settings`.
    """
    clips = gather_inputs(inputs, split, options)
    clips = list(each_channel(clips)) if by_channel else clips
    name = str(Path(model.name).resolve()) if Path(model.name).exists() else model.name
    with open_output(clips, {"model": name, **settings}) as writer:
        if (finished := len(clips) - len(writer.todo) - len(writer.spared)) > 0:
            logger.info("Skipping %d of %d clips, which %s already holds.", finished, len(clips), output)
        for clip in () if writer.settings.get("row_languages") else clips:
            clip.language = None
        job = Job(writer.todo, options.needs, partly_done=len(writer.todo) < len(clips))
        try:
            _write(job, model, writer, crew or Crew())
        except OSError as error:
            if output is None:
                raise
            raise UsageError(f"Cannot write {output} ({first_line(error)}). Run the command again to go on.") from error
    if writer.spared:
        logger.error(
            "Not replaced, though the audio or the model has changed: %s. That may have been edited. "
            "Move it away or delete it, or add --overwrite to write everything anew.",
            some_of(writer.spared),
        )
    if job.failures:
        logger.error("%d of %d clips could not be %s.", len(job.failures), len(clips), verb)
    return len(job.failures) + len(writer.spared)


def _write(job: Job, model: Model, writer: Output, crew: Crew) -> None:
    if not writer.settings.get("vad_and_fallback", True):
        model = model._replace(load=partial(model.load, **UNGUARDED))
    run = crew.share(model, job.clips) if job.clips else None
    writer.start()
    if run is not None:
        try:
            for clip, result in job.results(run):
                writer.write(clip, result)
        except (KeyboardInterrupt, UsageError):
            writer.end(is_finished=False)
            raise
        writer.end(is_finished=True)
