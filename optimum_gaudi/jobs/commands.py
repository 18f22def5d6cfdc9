"""`transcribe`, `align`, `classify` and `embed`: for each, which pipeline writes to which output."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from ..checkpoints import Checkpoint
from ..data.corpora.corpus import ReadOptions
from ..data.corpora.inputs import EACH, Inputs
from ..data.utterance import Utterance
from ..errors import UsageError
from ..inference.loading import Model
from ..inference.options import ALIGN, VECTORS, CueOptions, DecodingOptions, RunOptions, refuse_unknown
from ..stores import checked, is_url
from .cuts import open_cuts
from .destinations import check_array_folder, checked_format, format_of, open_arrays, open_formatted
from .driver import Job, Run, drive
from .encoding import decoded, encoded
from .formats import ALIGNMENTS, LABELS, SUBTITLES, TRANSCRIPTS
from .outputs import Output, Several
from .shards.spreading import Place, Spread
from .work import Work

KINDS = {"transcribe": TRANSCRIPTS, "align": ALIGNMENTS, "classify": LABELS}


def model_of(name: str | os.PathLike[str], flags: dict[str, Any]) -> Model:
    """Its keywords are removed from `flags`."""
    checkpoint = Checkpoint(os.fspath(name), *(flags.pop(key, None) for key in ("cache_dir", "token", "revision")))
    return Model(checkpoint, RunOptions().updated(flags), DecodingOptions().updated(flags))


def transcribe(name: str, inputs: Any, output: Place, format: str | None = None, **flags: Any) -> dict[str, Any]:
    model, path = model_of(name, flags), None if output is None or flags.get("shard") else Path(checked(output))
    if format_of(TRANSCRIPTS, format, path)[0] in SUBTITLES:
        model = replace(model, options=replace(model.options, timestamps=True, subtitles=True))
    job = Job.of(model, model.recognizer_kind, Model.recognizer, None, job="transcribe")
    return run_job(job, inputs, output, {"format": format, "cues": CueOptions().updated(flags).given()}, **flags)


def align(
    name: str, inputs: Any, output: Place, format: str | None = None, cut: Place = None, **flags: Any
) -> dict[str, Any]:
    job = Job.of(model_of(name, flags), ALIGN, methodcaller("emitter", aligns=True), "text", job="align")
    if is_url(cut := None if cut is None else checked(cut)):
        raise UsageError("--cut writes a corpus for training, which reads only disks. Name a folder.")
    delivery = {"format": format, "cues": CueOptions().updated(flags).given(), "cut": cut}
    return run_job(job, inputs, output, delivery, **flags)


def classify(name: str, inputs: Any, output: Place, format: str | None, top_k: int, **flags: Any) -> dict[str, Any]:
    if top_k < 1:
        raise UsageError(f"--top_k is {top_k}. Set it to 1 or more.")
    job = Job.of(model_of(name, flags), VECTORS, methodcaller("classifier", top_k), None, job="classify", top_k=top_k)
    return run_job(job, inputs, output, {"format": format}, **flags)


def embed(name: str, inputs: Any, output: Place, layer: int | None, pool: str | None, **flags: Any) -> dict[str, Any]:
    load = methodcaller("embedder", layer, pool)
    job = Job.of(model_of(name, flags), VECTORS, load, None, job="embed", layer=layer, pool=pool or "mean")
    return run_job(job, inputs, output, {}, **flags)


def run_job(job: Job, inputs: Any, output: Place, delivery: Mapping[str, Any], /, **flags: Any) -> dict[str, Any]:
    assert job.settings is not None
    spread, split, allowed = Spread.of(flags), flags.pop("split", None), flags.pop("allowed_stores", None)
    if (channel := flags.get("channel")) == EACH and not job.needs:
        del flags["channel"]
    options = ReadOptions.of_flags(flags, job.needs)
    refuse_unknown(flags, "This job")
    reading = {"inputs": inputs, "split": split, "options": options, "allowed_stores": allowed or ()}
    command, job = job.settings.values["job"], replace(job, settings=job.settings.including(channel=channel))
    return spread.run(Results([job], {"command": command, **delivery}, reading), output)


class Results(Work):
    """A result for each clip."""

    def inputs(self) -> Inputs:
        inputs, split, options, allowed = self.reading.values()
        cut = self.delivery.get("cut")  # That folder is no input, even if it lies among them.
        return Inputs(inputs, split, replace(options, without=cut and Path(cut)), allowed)

    def check(self, path: Path | None, is_many: bool = False) -> None:
        if kind := KINDS.get(self.delivery["command"]):
            limits = CueOptions(**self.delivery.get("cues", {}))
            format, _ = checked_format(kind, self.delivery["format"], path, limits, is_many)
            settings = self.jobs[0].settings
            if kind is TRANSCRIPTS and settings and (format in SUBTITLES) != bool(settings.values.get("subtitles")):
                remedy = f"Run them with --format {format}, or merge to .jsonl and use optimum-gaudi subtitles"
                raise UsageError(f"The shards were not made for {format}. {remedy}.")
        else:
            check_array_folder(path)

    def outputs(self, stack: ExitStack, clips: Sequence[Utterance], path: Path | None, overwrite: bool) -> list[Output]:
        delivery, opens = self.delivery, list[Callable[..., AbstractContextManager[Output]]]()
        if kind := KINDS.get(delivery["command"]):
            opens.append(
                partial(open_formatted, kind, delivery["format"], path, CueOptions(**delivery.get("cues", {})))
            )
        else:
            opens.append(partial(open_arrays, path))
        opens += [partial(open_cuts, Path(cut))] if (cut := delivery.get("cut")) else []
        return [Several(*(stack.enter_context(each(clips, self.jobs[0].settings, overwrite)) for each in opens))]

    def deliver(
        self, clips: Sequence[Utterance], path: Path | None, overwrite: bool, stored: Sequence[Run] | None = None
    ) -> dict[str, Any]:
        with ExitStack() as stack:
            (output,) = self.outputs(stack, clips, path, overwrite)
            outcome = drive(self.jobs[0], output, stored[0] if stored else None)
        return {
            "clips": len(output.clips),
            "written": outcome.written,
            "failed": [finding.as_row() for finding in outcome.failures],
            "outdated": output.spared,
            "warnings": outcome.warnings,
        }

    def encoded(self, pipeline: Any, clip: Utterance, result: Any) -> Any:
        return encoded(result)

    def decoded(self, row: Any) -> Any:
        return decoded(row)
