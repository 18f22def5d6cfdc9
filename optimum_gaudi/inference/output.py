"""Writing transcripts: to a stream, one file, or a folder."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from ..data.utterance import Utterance
from ..errors import UsageError

FORMATS = ("txt", "jsonl")


class TranscriptWriter:
    """Knows its files from the start, so that it can refuse to overwrite them before any work is done."""

    def __init__(
        self, utterances: Sequence[Utterance], format: str | None, output: Path | None, overwrite: bool
    ) -> None:
        suffix = output.suffix.removeprefix(".") if output and not output.is_dir() else ""
        self.utterances = utterances
        self.format = format or (suffix if suffix in FORMATS else "txt")
        self.file_per_clip = output is not None and suffix not in FORMATS and self.format == "txt"
        if output is None:
            self.files = []
        elif self.file_per_clip:
            self.files = [output / f"{stem}.txt" for stem in _distinct_stems(utterances)]
        else:
            self.files = [output if suffix in FORMATS else output / "transcripts.jsonl"]

        if self.files:
            check_writable_folder(self.files[0].parent, "--output")
        if not overwrite and (taken := next((file for file in self.files if file.exists()), None)):
            raise UsageError(f"{taken} already exists. Choose another --output, or add --overwrite.")

    def write(self, texts: Sequence[str], stream: TextIO) -> None:
        lines = [self._line(utterance, text) + "\n" for utterance, text in zip(self.utterances, texts, strict=True)]
        if not self.files:
            stream.writelines(lines)
            return
        self.files[0].parent.mkdir(parents=True, exist_ok=True)
        for file, content in zip(self.files, lines if self.file_per_clip else ["".join(lines)], strict=True):
            file.write_text(content, encoding="utf-8")

    def _line(self, utterance: Utterance, text: str) -> str:
        if self.format == "jsonl":
            row = {"id": utterance.id, "audio": str(utterance.audio), "duration": utterance.duration, "text": text}
            return json.dumps(row, ensure_ascii=False)
        return text if self.file_per_clip or len(self.utterances) == 1 else f"{utterance.id}\t{text}"


def check_writable_folder(folder: Path, flag: str) -> None:
    """Raise unless `folder` is, or can be made, a folder to write in. Creates nothing."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"{existing} is not a folder that you can write in. Choose another {flag}.")


def _distinct_stems(utterances: Sequence[Utterance]) -> list[str]:
    """File names from ids: never a path, and never the same twice, even where case is ignored."""
    stems, used = [], set()
    for utterance in utterances:
        stem = base = re.sub(r'[\\/:*?"<>|\x00-\x1f]', "_", utterance.id)[:200]
        copy = 1
        while stem.casefold() in used:
            copy += 1
            stem = f"{base}-{copy}"
        used.add(stem.casefold())
        stems.append(stem)
    return stems
