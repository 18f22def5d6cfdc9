"""Telling what this package wrote from what people wrote, so that no model is scored or trained on its own text."""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

LEFT_OUT = "left_out.jsonl"
UNFINISHED = "corpus.unfinished"
"""Lies in the folder of `align --cut` until the corpus is whole."""
_REPORT = {"id", "audio", "reference", "text", "wer", "cer"}
_OTHERS = (
    {"id", "audio", "duration", "text", "words"},
    {"id", "audio", "duration", "text", "language", "segments"},
    {"id", "audio", "split", "problem", "detail"},
    {"id", "audio_filepath", "duration", "text", "cer"},
)


def is_report(columns: Collection[str]) -> bool:
    """Whether a table is what `evaluate --output` writes."""
    return _REPORT.issubset(columns)


def is_own_table(path: Path, columns: Collection[str]) -> bool:
    """Once it is renamed to be a manifest, a transcript is one."""
    journal = path.with_name(f".{path.name.replace('.rejected.', '.')}.journal")
    is_transcribed = journal.exists() or path.name in ("transcripts.jsonl", LEFT_OUT)
    return is_report(columns) or (is_transcribed and any(each.issubset(columns) for each in _OTHERS))


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def own_texts(folder: Path) -> tuple[set[str], set[str]]:
    """Of the .txt files that `transcribe` wrote into `folder`: their digests, and the stems of those without one.

    A journal of format 1 has no digests, so it cannot show that a file has been corrected since.
    """
    digests, stems = set(), set()
    for journal in folder.glob(".*[tT][xX][tT].journal"):
        with suppress(OSError, ValueError, AttributeError):
            entries = [json.loads(line) for line in journal.read_bytes().split(b"\n")[1:-1]]
            digests |= {entry.get("output") for entry in entries}
            stems |= {entry["name"] for entry in entries if "name" in entry and not entry.get("output")}
    return digests, stems
