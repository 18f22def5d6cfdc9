"""Who speaks when, from a diariser's RTTM files."""

import math
import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ..errors import UsageError, some_of
from .audio.decoders import AudioError
from .text.files import read_lines


class Turn(NamedTuple):
    start: float
    end: float
    speaker: str


class Diarization:
    def __init__(self, place: str | os.PathLike[str]) -> None:
        """`place` is one file, or a folder that has them at any depth."""
        self._root, self._turns = Path(place).expanduser(), defaultdict[str, list[Turn]](list)
        inside = (path for path in self._root.rglob("[!.]*") if path.suffix.lower() == ".rttm")
        if not (files := [self._root] if self._root.is_file() else sorted(inside)):
            raise UsageError(f"--speakers {place} is no RTTM file, and holds none. Name one, or say channels.")
        self._files = defaultdict[str, set[Path]](set)
        for path in files:
            for number, line in enumerate(read_lines(path, None), 1):
                if (fields := line.split()) and fields[0].upper() == "SPEAKER":
                    name, turn = _turn_in(fields, f"Line {number} of {path}")
                    self._turns[name].append(turn)
                    self._files[name].add(path)

    def turns_of(self, id: str, audio: str, offset: float | None) -> list[Turn]:
        """Of a clip that starts at `offset` of the file `audio`, in its times. RTTM names the clip or the file."""
        own = [(id, 0.0)] * (id != Path(audio).stem)
        for name, shift in own + [(name, offset or 0) for name in (Path(audio).stem, Path(audio).name)]:
            if (name := "_".join(name.split())) in self._turns:
                if len(self._files[name]) > 1:
                    raise AudioError(f"{some_of(sorted(self._files[name]))} all have turns for {name}. Keep one.")
                return [Turn(start - shift, end - shift, who) for start, end, who in sorted(self._turns[name])]
        raise AudioError(
            f"{self._root} has no turns for {Path(audio).stem}, only for {some_of(self._turns) or 'nothing'}. "
            "Make the second field of its lines the recording's name."
        )


def _turn_in(fields: list[str], place: str) -> tuple[str, Turn]:
    """The two fields after the speaker may be missing."""
    try:
        start, duration = (float(each.replace(",", ".")) for each in fields[3:5])
        if not (8 <= len(fields) <= 10 and math.isfinite(start + duration) and duration >= 0):
            raise ValueError
        if any(each != "<NA>" and each[-1].isalpha() and each.upper() != "NA" for each in fields[8:]):
            raise ValueError
    except ValueError:
        raise UsageError(
            f"{place} is not RTTM's SPEAKER FILE 1 START DURATION <NA> <NA> NAME <NA> <NA>. Write names without spaces."
        ) from None
    return fields[1], Turn(start, start + duration, fields[7])
