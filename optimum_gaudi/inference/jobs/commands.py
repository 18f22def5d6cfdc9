"""Transcribing files and scoring a corpus."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ...data.corpora.corpus import Corpus, ReadOptions
from ...data.corpora.inputs import distinct_names, each_channel, gather_inputs, tell_namesakes_apart
from ...data.utterance import Utterance
from ...errors import UsageError, first_line, some_of
from ...log import logger
from ..english import english_normalizer
from ..options import UNGUARDED
from ..scoring import NORMALIZATIONS, Normalization
from ..transcriber import Transcriber
from .comparison import CONFIDENCE, difference
from .evaluation import PER_CLIP_SUFFIXES, Evaluation, write_report
from .job import Job
from .output import Output, open_output
from .writing import check_writable_folder, refuse_to_overwrite, sole_writer


class Model(NamedTuple):
    name: str
    load: Callable[..., Transcriber]
    """That takes seconds, so it waits until the inputs have been checked. `transcribe` may override keywords."""


def transcribe(
    inputs: Sequence[str],
    model: Model,
    stream: TextIO,
    options: ReadOptions,
    settings: Mapping[str, Any],
    *,
    split: str | None = None,
    by_channel: bool = False,
    format: str | None = None,
    output: Path | None = None,
    overwrite: bool = False,
) -> int:
    """Write transcripts in input order, under `output` or else to `stream`. Returns how many clips got none.

    Work that `output` already holds is skipped, provided that it was done with the same model and `settings`.
    """
    clips = gather_inputs(inputs, split, options)
    clips = list(each_channel(clips)) if by_channel else clips
    name = str(Path(model.name).resolve()) if Path(model.name).exists() else model.name
    settings = {"model": name, **settings, "row_languages": True}
    with open_output(clips, format, output, stream, settings, overwrite) as writer:
        if finished := len(clips) - len(writer.todo) - len(writer.spared):
            logger.info("Skipping %d of %d clips, which %s already holds.", finished, len(clips), output)
        for clip in () if writer.settings["row_languages"] else clips:
            clip.language = None
        job = Job(writer.todo, partly_done=len(writer.todo) < len(clips))
        try:
            _write(job, model, writer)
        except OSError as error:
            if output is None:
                raise
            raise UsageError(f"Cannot write {output} ({first_line(error)}). Run the command again to go on.") from error
    if writer.spared:
        logger.error(
            "Not replaced, though the audio or the model has changed: %s. That text may have been edited. "
            "Move it away or delete it, or add --overwrite to write everything anew.",
            some_of(writer.spared),
        )
    if job.failures:
        logger.error("%d of %d clips could not be transcribed.", len(job.failures), len(clips))
    return len(job.failures) + len(writer.spared)


def _write(job: Job, model: Model, writer: Output) -> None:
    earlier = {} if writer.settings.get("vad_and_fallback", True) else UNGUARDED
    transcriber = model.load(**earlier) if job.clips else None
    writer.start()
    if transcriber is not None:
        try:
            for clip, transcript in job.results(transcriber._engine):
                writer.write(clip, transcript)
        except (KeyboardInterrupt, UsageError):
            writer.end(is_finished=False)
            raise
        writer.end(is_finished=True)


def evaluate(
    data: Any,
    models: Sequence[Model],
    options: ReadOptions,
    *,
    split: str | None = None,
    normalization: str = "standard",
    worst: int = 5,
    output: Path | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Error rates and speed on a corpus: by default on its test split, else validation, else all of it.

    For several models, each one's under "models", and how each differs from those before it under "differences".
    """
    if normalization not in NORMALIZATIONS:
        raise UsageError(f"Unknown normalization {normalization!r}. Choose {' or '.join(NORMALIZATIONS)}.")
    if worst < 0:
        raise UsageError(f"--worst is {worst}. Set it to 0 or more.")
    with ExitStack() as stack:
        if output is not None:
            if output.suffix.lower() not in PER_CLIP_SUFFIXES or output.is_dir():
                raise UsageError(f"--output is {output}. Name a file that ends in {' or '.join(PER_CLIP_SUFFIXES)}.")
            check_writable_folder(output.parent, "--output")
            stack.enter_context(sole_writer(output.with_name(f".{output.name}.lock"), output))
            if not overwrite:
                refuse_to_overwrite(output)
        corpus = Corpus.open(data, options)
        split = split or corpus.splits_for("test", "validation", or_else="--split {} or --split all")
        tell_namesakes_apart(clips := corpus.select(split))
        corpus.report(whole=(is_whole := corpus.splits_in(split) is None))
        job, names = Job(clips, needs_text=True), dict(zip(map(id, clips), distinct_names(clips), strict=True))
        normalize = (
            english_normalizer([model.name for model in models]) if normalization == "english" else normalization
        )
        logger.info("Scoring %d clips of %s.", len(job.clips), "the whole corpus" if is_whole else f"the split {split}")
        runs = [_score(model, job, names, normalize) for model in models]
        for evaluation, _ in runs:
            evaluation.keep_only(job.clips)
        shared = {
            "normalization": f"{normalization}: {NORMALIZATIONS[normalization]}",
            "failed": [finding.as_row() for finding in job.failures],
        }
        results = [evaluation.summary(worst) | speed | shared for evaluation, speed in runs]
        if output is not None:
            write_report(output, [evaluation for evaluation, _ in runs])
    if len(models) == 1:
        return results[0]
    return shared | {
        "models": [{"model": model.name} | result for model, result in zip(models, results, strict=True)],
        "differences": [
            {"model": later.model, "against": earlier.model} | difference(later.scores, earlier.scores)
            for (earlier, _), (later, _) in combinations(runs, 2)
        ],
        "confidence": CONFIDENCE,
    }


def _score(
    model: Model, job: Job, names: Mapping[int, str], normalize: Normalization
) -> tuple[Evaluation, dict[str, Any]]:
    transcriber = model.load()
    engine, heard = transcriber._engine, list[tuple[Utterance, str, float]]()
    with engine.runner.exclusive():
        heard += ((clip, transcript.text, transcript.duration) for clip, transcript in job.results(engine))
        usage, seconds = engine.usage, time.perf_counter() - engine.usage.started
    if not heard:
        raise UsageError(f"No clip could be scored. {job.failures[0].detail}")
    evaluation = Evaluation(model.name, normalize, engine.language)
    for clip, text, duration in heard:
        evaluation.add(clip, names[id(clip)], engine.spaced_like(clip.text or "", text), duration)
    return evaluation, {
        "rtfx": sum(duration for *_, duration in heard) / seconds,
        "padding": 1 - usage.real_samples / usage.samples if usage.samples else 0.0,
        "shapes": len(usage.shapes),
        "skipped_seconds": job.skipped,
        "busy_slots": usage.decoder.busy_slot_steps / usage.decoder.slot_steps if usage.decoder.slot_steps else None,
    }
