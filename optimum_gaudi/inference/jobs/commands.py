"""Transcribing files and scoring a corpus."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from ...data.corpora.corpus import Corpus, ReadOptions, gather_inputs
from ...errors import UsageError, first_line
from ...log import logger
from ..scoring import NORMALIZATIONS
from ..transcriber import Transcriber
from .evaluation import PER_CLIP_SUFFIXES, Evaluation
from .job import Job
from .output import check_writable_folder, open_output, refuse_to_overwrite

# Loading takes seconds, so it waits until the inputs have been checked.
LoadTranscriber = Callable[[], Transcriber]


def transcribe(
    inputs: Sequence[str],
    load: LoadTranscriber,
    stream: TextIO,
    options: ReadOptions,
    settings: Mapping[str, Any],
    *,
    split: str | None = None,
    format: str | None = None,
    output: Path | None = None,
    overwrite: bool = False,
) -> int:
    """Write transcripts in input order, under `output` or else to `stream`. Returns how many clips failed.

    Work that `output` already holds is skipped, provided that it was done with the same `settings`.
    """
    clips = gather_inputs(inputs, split, options)
    writer = open_output(clips, format, output, stream, settings, overwrite)
    if finished := len(clips) - len(writer.todo):
        logger.info("Skipping %d of %d clips, which %s already holds.", finished, len(clips), output)
    job = Job(writer.todo, partly_done=finished > 0)
    if job.clips:
        engine = load()._engine
        try:
            writer.start()
            for clip, transcript in job.results(engine):
                writer.write(clip, transcript)
            writer.finish()
        except OSError as error:
            if output is None:
                raise
            raise UsageError(f"Cannot write {output} ({first_line(error)}). Run the command again to go on.") from error
    if job.failures:
        logger.error("%d of %d clips could not be transcribed.", len(job.failures), len(clips))
    return len(job.failures)


def evaluate(
    data: Any,
    load: LoadTranscriber,
    options: ReadOptions,
    *,
    split: str | None = None,
    normalization: str = "standard",
    worst: int = 5,
    output: Path | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Error rates and speed on a corpus: by default on its test split, else validation, else all of it."""
    if normalization not in NORMALIZATIONS:
        raise UsageError(f"Unknown normalization {normalization!r}. Choose {' or '.join(NORMALIZATIONS)}.")
    if worst < 0:
        raise UsageError(f"--worst is {worst}. Set it to 0 or more.")
    if output is not None:
        if output.suffix.lower() not in PER_CLIP_SUFFIXES or output.is_dir():
            raise UsageError(f"--output is {output}. Name a file that ends in {' or '.join(PER_CLIP_SUFFIXES)}.")
        check_writable_folder(output.parent, "--output")
        if not overwrite:
            refuse_to_overwrite(output)
    corpus = Corpus.open(data, options)
    split = split or corpus.splits_for("test", "validation")
    job, evaluation = Job(corpus.select(split), needs_text=True), Evaluation(normalization)
    engine = load()._engine
    logger.info("Scoring %d clips of %s.", len(job.clips), f"the split {split}" if split else "the whole corpus")
    transcripts = [(clip, replace(transcript, words=())) for clip, transcript in job.results(engine)]
    usage = engine.usage
    seconds = time.perf_counter() - usage.started
    if not transcripts:
        raise UsageError(f"No clip could be scored. {job.failures[0].detail}")
    for clip, transcript in transcripts:
        evaluation.add(clip, transcript)
    result = evaluation.summary(worst)
    if output is not None:
        evaluation.write(output)
    return result | {
        "rtfx": result["audio_seconds"] / seconds,
        "padding": 1 - usage.real_samples / usage.samples if usage.samples else 0.0,
        "shapes": len(usage.shapes),
        "failed": [finding.as_row() for finding in job.failures],
    }
