"""`transcribe`, `align`, `classify` and `embed`: for each, which pipeline writes to which output."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint
from ..data.corpora.corpus import ReadOptions
from ..data.corpora.inputs import EACH, each_channel, gather_inputs
from ..errors import UsageError
from ..inference.loading import Model
from ..inference.options import ALIGN, VECTORS, CueOptions, DecodingOptions, RunOptions, refuse_unknown
from .crew import Crew
from .cuts import open_cuts
from .destinations import format_of, open_arrays, open_formatted
from .driver import Job, drive
from .formats import ALIGNMENTS, LABELS, SUBTITLES, TRANSCRIPTS
from .outputs import Output, Several

Place = str | os.PathLike[str] | None
Open = Callable[..., AbstractContextManager[Output]]
"""From the clips, the settings, and whether to overwrite."""


def path_of(place: Place) -> Path | None:
    return None if place is None else Path(place).expanduser()


def model_of(name: str | os.PathLike[str], flags: dict[str, Any]) -> Model:
    """Its keywords are removed from `flags`."""
    checkpoint = Checkpoint(os.fspath(name), *(flags.pop(key, None) for key in ("cache_dir", "token", "revision")))
    return Model(checkpoint, RunOptions().updated(flags), DecodingOptions().updated(flags))


def transcribe(name: str, inputs: Any, output: Place, format: str | None = None, **flags: Any) -> dict[str, Any]:
    model, limits = model_of(name, flags), CueOptions().updated(flags)
    if format_of(TRANSCRIPTS, format, path_of(output))[0] in SUBTITLES:
        model = replace(model, options=replace(model.options, timestamps=True, subtitles=True))
    job = Job.of(model, model.recognizer_kind, Model.recognizer, None, job="transcribe")
    return run_job(job, inputs, [partial(open_formatted, TRANSCRIPTS, format, path_of(output), limits)], **flags)


def align(
    name: str, inputs: Any, output: Place, format: str | None = None, cut: Place = None, **flags: Any
) -> dict[str, Any]:
    job = Job.of(model_of(name, flags), ALIGN, methodcaller("emitter", aligns=True), "text", job="align")
    outputs: list[Open] = [partial(open_formatted, ALIGNMENTS, format, path_of(output), CueOptions().updated(flags))]
    if folder := path_of(cut):
        outputs.append(partial(open_cuts, folder))
    return run_job(job, inputs, outputs, folder, **flags)


def classify(name: str, inputs: Any, output: Place, format: str | None, top_k: int, **flags: Any) -> dict[str, Any]:
    if top_k < 1:
        raise UsageError(f"--top_k is {top_k}. Set it to 1 or more.")
    job = Job.of(model_of(name, flags), VECTORS, methodcaller("classifier", top_k), None, job="classify", top_k=top_k)
    return run_job(job, inputs, [partial(open_formatted, LABELS, format, path_of(output), CueOptions())], **flags)


def embed(name: str, inputs: Any, output: Path, layer: int | None, pool: str | None, **flags: Any) -> dict[str, Any]:
    load = methodcaller("embedder", layer, pool)
    job = Job.of(model_of(name, flags), VECTORS, load, None, job="embed", layer=layer, pool=pool or "mean")
    return run_job(job, inputs, [partial(open_arrays, output)], **flags)


def run_job(
    job: Job,
    inputs: Any,
    outputs: Sequence[Open],
    own_folder: Path | None = None,
    /,
    split: str | None = None,
    overwrite: bool = False,
    crew: Crew | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """`own_folder` is no input, even if it lies among them."""
    if (channel := flags.get("channel")) == EACH and not job.needs:
        del flags["channel"]
    reading = ReadOptions.of_flags(flags, job.needs)
    refuse_unknown(flags, "This job")
    clips = gather_inputs(inputs, split, replace(reading, without=own_folder))
    clips = list(each_channel(clips)) if channel == EACH else clips
    assert job.settings is not None
    with ExitStack() as stack:
        settings = job.settings.including(channel=channel)
        output = Several(*(stack.enter_context(each(clips, settings, overwrite)) for each in outputs))
        outcome = drive(job, output, crew)
    return {
        "clips": len(output.clips),
        "written": outcome.written,
        "failed": [finding.as_row() for finding in outcome.failures],
        "outdated": output.spared,
        "warnings": outcome.warnings,
    }
