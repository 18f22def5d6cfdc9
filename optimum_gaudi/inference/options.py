"""The choices that change a transcript."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any

from ..errors import UsageError

FALLBACK = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
UNGUARDED: Mapping[str, Any] = MappingProxyType({"vad": False, "temperature": 0.0})
"""Keywords under which Whisper's first text for every window stands."""
_HOTTEST, _MOST_TEMPERATURES, _LARGEST_WEIGHT = 2, 20, 100
_MOST_BEAMS, _MOST_DEVICE_BEAMS = 1000, 32


@dataclass(frozen=True)
class DecodingOptions:
    """The keywords of `Transcriber`, as they were given. An engine refuses those that do not apply to it."""

    window_seconds: float | None = None
    language: str | None = None
    task: str | None = None
    timestamps: bool = False
    vad: bool = True
    temperature: float | Sequence[float] | None = None
    beam_size: int | None = None
    prompt: str | None = None
    hotwords: str | Sequence[str] | None = None
    word_timestamps: bool = False
    lm: str | os.PathLike[str] | None = None
    lm_weight: float | None = None
    word_bonus: float | None = None

    def __post_init__(self) -> None:
        given = _as_list(FALLBACK if self.temperature is None else self.temperature)
        are_sound = all(isinstance(each, Real) and 0 <= float(each) <= _HOTTEST for each in given)
        if not (are_sound and 0 < len(given) <= _MOST_TEMPERATURES):
            raise UsageError(
                f"The temperature is {self.temperature!r}. Give 1 to {_MOST_TEMPERATURES} numbers from 0 to {_HOTTEST}."
            )
        self.check_beams(are_on_device=False)
        if (self.beam_size or 1) > 1 and 0 not in given:
            raise UsageError("Beams apply only at temperature 0. Add 0 to --temperature, or drop --beam_size.")
        if not all(isinstance(each, str) for each in [self.prompt or "", *_as_list(self.hotwords)]):
            raise UsageError("The prompt or a hotword is not text. Pass a string, or for hotwords a list of strings.")
        for name, value in self.weights.items():
            least = 0 if name == "lm_weight" else -_LARGEST_WEIGHT
            if not (isinstance(value, Real) and least <= float(value) <= _LARGEST_WEIGHT):
                raise UsageError(f"--{name} is {value!r}. Give a number from {least} to {_LARGEST_WEIGHT}.")
            if self.lm is None:
                raise UsageError(f"--{name} weighs a language model. Add --lm, or drop it.")

    @property
    def weights(self) -> dict[str, float]:
        """Those of the language model that were given."""
        return {name: value for name in ("lm_weight", "word_bonus") if (value := getattr(self, name)) is not None}

    @property
    def temperatures(self) -> list[float]:
        return [float(each) for each in _as_list(FALLBACK if self.temperature is None else self.temperature)]

    @property
    def phrases(self) -> list[str]:
        """The hotwords, each once. Commas, semicolons and line breaks separate them too."""
        parts = (part for each in _as_list(self.hotwords) for part in re.split(r"[,;\n\uff0c\u3001]", each))
        return list(dict.fromkeys(filter(None, (" ".join(part.split()) for part in parts))))

    def check_beams(self, are_on_device: bool) -> None:
        beams = 1 if self.beam_size is None else self.beam_size
        if not (isinstance(beams, Integral) and 1 <= beams <= (_MOST_DEVICE_BEAMS if are_on_device else _MOST_BEAMS)):
            raise UsageError(
                f"The beam size is {self.beam_size!r}. Choose a whole number from 1 to {_MOST_DEVICE_BEAMS} "
                f"for Whisper, or to {_MOST_BEAMS} for a CTC model."
            )

    def refuse(self, model: str, *names: str) -> None:
        for name in names:
            if _as_list(getattr(self, name)) not in (_as_list(getattr(DecodingOptions, name)), [""]):
                raise UsageError(f"--{'no_vad' if name == 'vad' else name} does not apply to {model}. Drop it.")


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, str | Real | os.PathLike) else list(value)
