"""Cues as SRT or WebVTT, and `subtitles`, which makes those of saved results."""

import html
import json
from pathlib import Path
from typing import Any

from ..data.corpora.names import Names
from ..data.rttm import Diarization
from ..data.text.files import read_lines
from ..errors import UsageError, first_line
from ..files import check_writable_folder, encoded, refuse_to_overwrite, replace_file
from ..inference.options import CHANNELS, CueOptions
from ..inference.speakers import with_turns
from ..inference.transcript import Transcript
from ..log import logger
from ..printable import printable
from .cues import cues
from .outputs import file_stem

# SRT has no escapes, so what players take for markup becomes a look-alike.
_SRT_SAFE = str.maketrans("<>{}", "\u2039\u203a\uff5b\uff5d")


def subtitles(transcript: Transcript, format: str, shift: float, limits: CueOptions | None) -> str:
    """`shift` is where the clip starts in its recording."""
    blocks = ["WEBVTT\n"] if format == "vtt" else []
    for number, cue in enumerate(cues(transcript, limits, names_speakers=format == "srt"), 1):
        times, text = f"{_clock(shift + cue.start)} --> {_clock(shift + cue.end)}", "\n".join(cue.lines)
        if format == "srt":
            blocks.append(f"{number}\n{times.replace('.', ',')}\n{text.translate(_SRT_SAFE)}\n")
        else:
            voice = f"<v {html.escape(printable(cue.speaker), quote=False)}>" if cue.speaker else ""
            blocks.append(f"{times}\n{voice}{html.escape(text, quote=False)}\n")
    return "\n".join(blocks)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def write_subtitles(
    results: Path, folder: Path, format: str, limits: CueOptions, speakers: str | None, overwrite: bool
) -> int:
    """A file for each line of `results`. Returns how many got none. A file that has this content already is no loss."""
    if speakers == CHANNELS:
        raise UsageError("Saved results have no channels. Add --speakers channels to transcribe, or name an RTTM here.")
    if folder.suffix.lower() in (".srt", ".vtt") and not folder.is_dir():
        raise UsageError(f"--output is {folder}, but each line gets a file of its own. Name a folder.")
    check_writable_folder(folder, "--output")
    diarization, names, failures = Diarization(speakers) if speakers else None, Names(), 0
    lines = [(number, line) for number, line in enumerate(read_lines(results, "utf-8"), 1) if line.strip()]
    for number, line in lines:
        try:
            row = json.loads(line)
            path = folder / f"{names.new(file_stem(str(row['id'])))}.{format}"
            content = encoded(subtitles(_transcript_in(row, diarization), format, row.get("offset") or 0, limits))
            if not (overwrite or (path.is_file() and path.read_bytes() == content)):
                refuse_to_overwrite(path)
            folder.mkdir(parents=True, exist_ok=True)
            replace_file(path, content)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError, OSError) as error:
            cause = f"It is no result of transcribe or align with --format jsonl ({first_line(error)})."
            logger.error(
                "Line %d of %s: %s", number, results, error if isinstance(error, UsageError | OSError) else cause
            )
            failures += 1
    if not lines:
        raise UsageError(f"{results} is empty. Name what transcribe wrote with --format jsonl.")
    logger.info("Wrote %d of %d files to %s.", len(lines) - failures, len(lines), folder)
    return failures


def _transcript_in(row: Any, diarization: Diarization | None) -> Transcript:
    if (transcript := Transcript.from_row(row)).text.strip() and not (transcript.words or transcript.segments):
        raise UsageError("Its text has no times. Make the file with transcribe or align, not evaluate.")
    if diarization is None:
        return transcript
    return with_turns(transcript, diarization.turns_of(row["id"], row.get("audio") or row["id"], row.get("offset")))
