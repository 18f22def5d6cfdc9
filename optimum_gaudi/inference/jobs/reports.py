"""What scoring any kind of model shares: the clips, the file with a row for each, and the speed."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...data.corpora.corpus import ALL, Corpus, ReadOptions
from ...data.corpora.inputs import distinct_names, tell_namesakes_apart
from ...errors import UsageError
from ...log import logger
from ...printable import printable
from .crew import SharedRun
from .job import Job
from .writing import check_writable_folder, encoded, refuse_to_overwrite, replace_file, sole_writer

_SUFFIXES = (".csv", ".jsonl")


@contextmanager
def reserved(output: Path | None, overwrite: bool) -> Iterator[None]:
    if output is None:
        yield
        return
    if output.suffix.lower() not in _SUFFIXES or output.is_dir():
        raise UsageError(f"--output is {output}. Name a file that ends in {' or '.join(_SUFFIXES)}.")
    check_writable_folder(output.parent, "--output")
    with sole_writer(output.with_name(f".{output.name}.lock"), output):
        if not overwrite:
            refuse_to_overwrite(output)
        yield


def clips_to_score(
    data: Any, options: ReadOptions, split: str | None, tunes: bool = False
) -> tuple[Job, dict[int, str], str]:
    """By default the test split, else validation, else all. With each clip's name, by its identity, and the split's."""
    corpus = Corpus.open(data, options)
    if tunes and split is None and corpus.splits_for("test") and not corpus.splits_for("validation"):
        raise UsageError(f"{corpus.name} has no validation split to tune on. Name another with --split.")
    split = split or corpus.splits_for(*([] if tunes else ["test"]), "validation", or_else="--split {} or --split all")
    tell_namesakes_apart(clips := corpus.select(split))
    corpus.report(whole=(is_whole := corpus.splits_in(split) is None))
    job = Job(clips, options.needs)
    logger.info("Scoring %d clips of %s.", len(job.clips), "the whole corpus" if is_whole else f"the split {split}")
    return job, dict(zip(map(id, clips), distinct_names(clips), strict=True)), ALL if is_whole else str(split)


def speed_of(run: SharedRun, job: Job, seconds: float) -> dict[str, Any]:
    """Once `run` has ended, on so many `seconds` of audio."""
    if not job.clips:
        raise UsageError(f"No clip could be scored. {job.failures[0].detail}")
    usage = run.usage
    padding = 1 - usage.real_samples / usage.samples if usage.samples else 0.0
    return {"rtfx": seconds / run.seconds, "padding": padding, "shapes": len(usage.shapes)}


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    lines = (printable(json.dumps(row, ensure_ascii=False)) + "\n" for row in rows)
    replace_file(path, encoded("".join(lines) if path.suffix.lower() == ".jsonl" else _as_csv(rows)))


def _as_csv(rows: Sequence[dict[str, Any]]) -> str:
    """For spreadsheets: marked as UTF-8, and with an apostrophe before any text that would run as a formula."""
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(
            f"'{c}" if isinstance(c, str) and c.lstrip().startswith(tuple("=+-@")) else c for c in row.values()
        )
    return f"\ufeff{file.getvalue()}"
