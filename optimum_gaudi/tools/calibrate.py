"""Writing a checkpoint that is measured for FP8, and reporting what FP8 costs it."""

import glob
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ..backends import select_backend
from ..data.corpora.corpus import ALL, Corpus, ReadOptions
from ..data.corpora.screening import refuse_if_mostly_unreadable, unreadable
from ..data.text.scoring import Score, totals
from ..data.utterance import Utterance
from ..errors import UsageError, first_line
from ..execution.fp8.measurements import FILE, Measurements
from ..execution.fp8.quant_config import refuse_quant_config
from ..files import check_writable_folder, sole_writer
from ..inference.calibration import Calibration
from ..inference.transcriber import Transcriber
from ..jobs.driver import Job, drive
from ..jobs.outputs import Collected
from ..log import logger
from .benchmark.workload import evenly_spaced


def calibrate(
    data: str,
    reading: ReadOptions,
    model: str,
    output: Path,
    *,
    split: str | None,
    clips: int,
    device: str,
    fp8_target: str | None,
    language: str | None,
) -> dict[str, Any]:
    """The report. `output` appears whole or not at all."""
    refuse_quant_config("calibrate", ", or use it with transcribe or evaluate")
    if clips < 1:
        raise UsageError(f"--clips is {clips}. Set it to 1 or more.")
    output, backend = output.resolve(), select_backend(device)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UsageError(f"{output} already exists and is not an empty folder. Choose another --output.")
    check_writable_folder(output.parent, "--output")
    try:
        fp8_device, fp8_target = device, backend.fp8_kernels(fp8_target).target
    except UsageError:
        logger.info("This card lacks the FP8 of %s, so the CPU will emulate it.", fp8_target := fp8_target or "gaudi2")
        fp8_device = "cpu"
    corpus = Corpus.open(data, reading)
    split = split or corpus.splits_for("train", "validation")
    sample = evenly_spaced(corpus.select(split), clips)
    refuse_if_mostly_unreadable(sample, unreadable(sample), share=1)
    corpus.report(whole=corpus.splits_in(split) is None)

    with sole_writer(output.with_name(f".{output.name}.lock"), output), _scratch_beside(output) as scratch:
        draft = Path(scratch, "model")
        _save(Transcriber.from_pretrained(model, device="cpu", dtype="float32", language=language), draft, output)
        # From the copy, so that what is measured is what was saved.
        transcriber = Transcriber.from_pretrained(draft, device=device, language=language)
        plain = _texts(transcriber, sample)
        sample = [clip for clip in sample if id(clip) in plain]
        measurements = Calibration(transcriber.model, draft / FILE, clips)(transcriber._pipeline, sample)
        if measurements is None:
            raise UsageError(f"{data} has no speech to measure on. Choose another corpus or --split.")
        if not measurements.chosen(fp8_target):
            raise UsageError(f"Each layer of {model} would alone change its predictions too much in FP8. Use bfloat16.")
        del transcriber
        options: dict[str, Any] = {"device": fp8_device, "fp8_target": fp8_target, "language": language}
        narrow = _texts(Transcriber.from_pretrained(draft, dtype="float8", **options), sample)
        if output.exists():
            output.rmdir()
        draft.rename(output)
    return (
        {"output": str(output), "split": split or ALL}
        | _layers(measurements, fp8_target)
        | _rates(sample, plain, narrow, language)
    )


def _scratch_beside(output: Path) -> AbstractContextManager[str]:
    """A hidden folder. Those of killed runs go first, which is safe while this run holds the lock."""
    prefix = f".{output.name}."
    for folder in output.parent.glob(glob.escape(prefix) + 8 * "[a-z0-9_]"):
        if folder.is_dir() and {each.name for each in folder.iterdir()} <= {"model"}:
            shutil.rmtree(folder)
    return tempfile.TemporaryDirectory(prefix=prefix, dir=output.parent)


def _save(transcriber: Transcriber, draft: Path, output: Path) -> None:
    try:
        transcriber.model.save_pretrained(draft)
        transcriber._pipeline.frontend.processor(transcriber.tokenizer).save_pretrained(draft)
    except Exception as error:  # safetensors has an error type of its own for a full disk.
        raise UsageError(f"Cannot write {output} ({first_line(error)}). Choose another --output.") from error


def _texts(transcriber: Transcriber, clips: Sequence[Utterance]) -> dict[int, str]:
    texts = Collected(clips, None, None, lambda pipeline, clip, each: pipeline.spaced_like(clip.text or "", each.text))
    drive(Job(transcriber.model.name_or_path, lambda _: transcriber._pipeline), texts)
    return texts.results


def _layers(measurements: Measurements, target: str) -> dict[str, Any]:
    chosen = measurements.chosen(target)
    return {
        "fp8_target": target,
        "fp8_share": sum(measurements.layers[name].share for name in chosen),
        "layers": [
            {"name": name, "share": layer.share, "error": layer.error[target], "harm": layer.harm[target]}
            | {"dtype": "float8" if name in chosen else "bfloat16"}
            for name, layer in measurements.layers.items()
        ],
    }


def _rates(
    clips: Sequence[Utterance], plain: dict[int, str], narrow: dict[int, str], language: str | None
) -> dict[str, Any]:
    def wer(references: dict[int, str], texts: dict[int, str]) -> float | None:
        scored = (clip for clip in clips if id(clip) in references)
        scores = [Score.of(references[id(c)], texts[id(c)], "", "standard", c.language or language) for c in scored]
        return totals(scores)["wer"] if any(score.words for score in scores) else None

    written = {id(clip): clip.text for clip in clips if clip.text is not None}
    rates = {"wer": wer(written, narrow), "unquantized_wer": wer(written, plain), "changed_words": wer(plain, narrow)}
    return {"clips": len(written or clips)} | rates
