"""From `--output` and `--format` to an output that this process alone may write."""

import io
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..data.utterance import Utterance
from ..errors import UsageError
from ..files import check_writable_folder, refuse_to_overwrite, sole_writer
from ..inference.options import CueOptions
from .formats import SUBTITLES, TRANSCRIPTS, Kind, json_line
from .journal import MANY_CLIPS, ONE_CLIP, Journal
from .outputs import Files, Lines, Output, Printed, Several
from .settings import Settings
from .sources import distinct

_ENDINGS = {"textgrid": "TextGrid"}
# Whoever writes one of these endings means a file.
_OTHER_FORMATS = re.compile(
    r"(nd)?json|[ct]sv|xlsx?|docx?|pdf|md|html?|xml|ya?ml|text|log|ass|ssa|sub|lrc|ctm|textgrid"
)
_INDEX, _INDEX_FORMAT = "index.jsonl", 1
_IS_LOOKING = ContextVar("is_looking", default=False)


@contextmanager
def only_looking() -> Iterator[None]:
    """Inside, outputs are opened without their locks, to see what they lack. They must not be started."""
    token = _IS_LOOKING.set(True)
    try:
        yield
    finally:
        _IS_LOOKING.reset(token)


@contextmanager
def locked(folder: Path, name: str, place: Path, flag: str = "--output") -> Iterator[Path]:
    """Holds the lock of the output `name` in `folder`, and gives the path of its journal."""
    check_writable_folder(folder, flag)
    with nullcontext() if _IS_LOOKING.get() else sole_writer(folder / f".{name}.lock", place):
        yield folder / f".{name}.journal"


def format_of(kind: Kind, format: str | None, path: Path | None) -> tuple[str, bool]:
    """The format, and whether `path` is a file of it."""
    suffix = path.suffix.lower().removeprefix(".") if path and not path.is_dir() else ""
    is_file, (*some, last) = suffix in kind.formats, kind.formats
    if not is_file and (_OTHER_FORMATS.fullmatch(suffix) or suffix in TRANSCRIPTS.formats):
        raise UsageError(
            f"--output ends in .{suffix}, which is not a format that is written. "
            f"End it in .{', .'.join(some)} or .{last}, or name a folder."
        )
    format = format.lower() if format else suffix if is_file else "txt" if "txt" in kind.formats else "jsonl"
    if format not in kind.formats:
        raise UsageError(f"Unknown format {format!r}. Choose {', '.join(some)} or {last}.")
    if is_file and suffix != format:
        raise UsageError(f"--output ends in .{suffix}, but --format is {format}. Change one of them.")
    return format, is_file


def checked_format(
    kind: Kind, format: str | None, path: Path | None, limits: CueOptions, is_many: bool
) -> tuple[str, bool]:
    """As `format_of`, if that suits the `limits` and the number of clips."""
    format, is_file = format_of(kind, format, path)
    if format not in ("txt", "jsonl") and is_many and (is_file or (path is None and format != "ctm")):
        what = "subtitle" if format in SUBTITLES else format
        raise UsageError(f"Each of the clips needs a {what} file of its own. Give --output a folder.")
    if format not in SUBTITLES and limits.given():
        raise UsageError(f"--{next(iter(limits.given()))} is for subtitles. Add --format srt or vtt, or drop it.")
    return format, is_file


@contextmanager
def open_formatted(
    kind: Kind,
    format: str | None,
    path: Path | None,
    limits: CueOptions,
    clips: Sequence[Utterance],
    settings: Settings,
    overwrite: bool,
) -> Iterator[Output]:
    format, is_file = checked_format(kind, format, path, limits, len(clips) > 1)
    render, clips = partial(kind.render, format), clips if path is None else distinct(clips)
    if format in SUBTITLES:
        unchosen = [*settings.defaults, *filter(limits.is_default, vars(limits))]
        render, settings = (
            partial(render, limits=limits),
            replace(settings.including(**vars(limits)), defaults=unchosen),
        )
    if path is None:
        yield Printed(clips, render, sys.stdout)
    elif not is_file and format != "jsonl":
        with locked(path, format, path) as journal:
            yield Files(clips, Journal(journal, settings, clips, overwrite), path, render, _ENDINGS.get(format, format))
    else:
        file, has_lines = path if is_file else path / f"{kind.name}.jsonl", format == "jsonl" or len(clips) > 1
        with locked(file.parent, file.name, file):
            own = _journal_of(file, settings.including(input=MANY_CLIPS if has_lines else ONE_CLIP), clips, overwrite)
            yield Lines(clips, own, file, render) if has_lines else Files(clips, own, file, render, "")


def check_array_folder(folder: Path | None) -> None:
    if folder is None or (folder.suffix.lower() in (".npy", ".npz", ".jsonl") and not folder.is_dir()):
        raise UsageError(f"--output is {folder or 'missing'}, but each clip gets a file of its own. Name a folder.")


@contextmanager
def open_arrays(folder: Any, clips: Sequence[Utterance], settings: Settings, overwrite: bool) -> Iterator[Output]:
    """An array file per clip, and their index. Each has a journal, so either is made again when it is missing."""

    def as_npy(clip: Utterance, name: str | None, result: Any) -> bytes:
        np.save(file := io.BytesIO(), result.array)
        return file.getvalue()

    def as_line(clip: Utterance, name: str | None, result: Any) -> str:
        row = {"duration": result.duration, "file": arrays.file_of(clip).name, "shape": result.array.shape}
        return json_line(clip, name, row | {"format": _INDEX_FORMAT, "warnings": result.warnings})

    with locked(folder, "npy", folder) as journal:
        clips = distinct(clips)
        index = Lines(clips, _journal_of(folder / _INDEX, settings, clips, overwrite), folder / _INDEX, as_line)
        arrays = Files(clips, Journal(journal, settings, clips, overwrite), folder, as_npy, "npy")
        edited = set(arrays.spared)  # Their lines would describe arrays that were not written.
        index.todo = [clip for clip in index.todo if str(arrays.file_of(clip)) not in edited]
        yield Several(arrays, index)


def _journal_of(file: Path, settings: Settings, clips: Sequence[Utterance], overwrite: bool) -> Journal:
    if not (path := file.with_name(f".{file.name}.journal")).exists() and not overwrite:
        refuse_to_overwrite(file)
    return Journal(path, settings, clips, overwrite)
