"""The options of inference, each declared once.

Flags, their help, the server's fields, a journal's settings and Python's keywords all derive from these fields.
The command line reads them before torch may be imported.
"""

import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..errors import UsageError
from ..execution.precisions import FP8_TARGETS, PRECISIONS

CTC, WHISPER, TRANSDUCER = "a CTC model", "Whisper", "a transducer"
ALIGN, VECTORS = "align", "a model that writes no text"
"""The kinds of pipeline, as messages name them."""
TEXT, ENCODERS = (CTC, WHISPER, TRANSDUCER), (CTC, TRANSDUCER, ALIGN, VECTORS)
EVERY_KIND = (*TEXT, ALIGN, VECTORS)
_FALLBACK, _MOST_TEMPERATURES = (0, 0.2, 0.4, 0.6, 0.8, 1), 20
CHANNELS = "channels"
"""For `speakers`: each channel is one."""
_Options = TypeVar("_Options", bound="Options")


class Option(NamedTuple):
    help: str | None
    """None for one that has neither a flag nor a keyword, and that only a resumed job sets."""
    kinds: Sequence[str] = TEXT
    served: Sequence[str] = ()
    """The fields under which a request to the server may send it."""
    usual: Callable[[Any, str], Any] | None = None
    """Gives the value that None stands for, from the other options and the kind of pipeline."""
    limits: tuple[float, float] | None = None
    """For a number. Whole limits make it a whole number."""
    argument: Mapping[str, Any] = {}
    """For argparse."""


def option(default: Any, help: str | None, kinds: Sequence[str] = TEXT, **keywords: Any) -> Any:
    """A dataclass field. The `keywords` are those of `Option`, and any of argparse's."""
    own = {name: keywords.pop(name) for name in Option._fields if name in keywords}
    number = {"type": type(own["limits"][0]), "metavar": "N"} if "limits" in own else {}
    return field(default=default, metadata={"option": Option(help, kinds, **own, argument=number | keywords)})


@dataclass(frozen=True)
class Options:
    @classmethod
    def declared(cls) -> dict[str, Option]:
        return {each.name: each.metadata["option"] for each in fields(cls)}

    @classmethod
    def flag_of(cls, name: str) -> str:
        """An option that is on by default has a flag that switches it off."""
        return f"no_{name}" if getattr(cls, name) is True else name

    def __post_init__(self) -> None:
        for name, declared in self.declared().items():
            least, most = declared.limits or (0, 0)
            kind, noun = (Integral, "a whole number") if isinstance(least, int) else (Real, "a number")
            for value in _flat(getattr(self, name)) if declared.limits else ():
                if not (isinstance(value, kind) and least <= float(value) <= most):
                    raise UsageError(f"--{name} is {value!r}. Give {noun} from {least:g} to {most:g}.")

    def updated(self: _Options, keywords: dict[str, Any]) -> _Options:
        """With those of `keywords` that name an option or its flag. They are removed from `keywords`."""
        given = {}
        for name in (name for name, declared in self.declared().items() if declared.help):
            if name in keywords:
                given[name] = keywords.pop(name)
            if (flag := self.flag_of(name)) in keywords:
                given[name] = not keywords.pop(flag)
        return replace(self, **given)

    def is_default(self, name: str) -> bool:
        return getattr(self, name) == getattr(type(self), name)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not self.is_default(name)}

    def resolved(self: _Options, kind: str, warnings: list[str] | None = None) -> _Options:
        """With the values that `kind` really uses. An option that it lacks is refused, or noted in `warnings`."""
        values = {}
        for name, declared in self.declared().items():
            if kind not in declared.kinds and not self.is_default(name):
                if warnings is None:
                    raise UsageError(f"--{self.flag_of(name)} does not apply to {kind}. Drop it.")
                warnings.append(f"{kind[0].upper()}{kind[1:]} takes no {name}, so it was not used.")
                values[name] = getattr(type(self), name)
            elif kind in declared.kinds and declared.usual and self.is_default(name):
                values[name] = declared.usual(self, kind)
        return replace(self, **values)


def refuse_unknown(keywords: Mapping[str, Any], function: str) -> None:
    for name in keywords:
        known = [name for each in (DecodingOptions, RunOptions) for name, own in each.declared().items() if own.help]
        close = [each for each in get_close_matches(name, known, 1) if each != name]
        remedy = f"Write {close[0]!r}" if close else "Pass it to from_pretrained" if name in known else "Drop it"
        raise UsageError(f"{function} takes no keyword {name!r}. {remedy}.")


def _numbers(text: str) -> list[float]:
    """One number, or a list such as 0,0.2. Two whole numbers around a comma may as well be one decimal."""
    if re.fullmatch(r"\d+,\d+", text):
        raise ArgumentTypeError(f"{text!r} is ambiguous. Write a decimal with a point, and a list with spaces")
    try:
        return [float(part) for part in text.strip("[]()").replace(",", " ").split()]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a number. Name the inputs before this flag") from None


def _with_lm(value: float) -> Callable[[Any, str], float | None]:
    return lambda options, kind: value if options.lm else None


@dataclass(frozen=True)
class DecodingOptions(Options):
    """The choices that change a result."""

    language: str | None = option(
        None,
        "Whisper's, else each row's or detected; or an MMS model's adapter",
        (CTC, WHISPER, ALIGN),
        served=["language"],
    )
    languages: Sequence[str] = option(
        (), "Whisper: detect among these only", (CTC, WHISPER), served=["languages"], nargs="+"
    )
    row_languages: bool = option(True, None, (*TEXT, ALIGN))
    """Whether a corpus's language column counts."""
    task: str | None = option(None, "Whisper: translate writes English", choices=["transcribe", "translate"])
    timestamps: bool = option(False, "Whisper: time the segments of short clips too, as subtitles do")
    word_timestamps: bool = option(False, "Whisper: time each word, as CTC models do")
    subtitles: bool = option(False, None)
    """Whether the result becomes cues, which take word times where the model has them."""
    speakers: str | os.PathLike[str] | None = option(
        None, "say who speaks: channels, or a diariser's RTTM file or a folder of them", (*TEXT, ALIGN)
    )
    vad: bool = option(True, "Whisper, transducers: decode everything, also what is not speech", (WHISPER, TRANSDUCER))
    temperature: float | Sequence[float] | None = option(
        None,
        "Whisper: those to try in turn for a window that fails; default: 0 0.2 0.4 0.6 0.8 1",
        [WHISPER],
        served=["temperature"],
        usual=lambda options, kind: _FALLBACK,
        limits=(0.0, 2.0),
        type=_numbers,
        nargs="+",
    )
    prompt: str | None = option(None, "Whisper: text whose style and spellings to follow", [WHISPER], served=["prompt"])
    hotwords: Sequence[str] = option((), "names to expect", served=["keywords", "hotwords"], nargs="+", action="extend")
    hotwords_file: str | os.PathLike[str] | None = option(None, "more of those, one per line", metavar="FILE")
    beam_size: int | None = option(
        None,
        "default: 1 for Whisper, and 32 with --lm or --hotwords",
        usual=lambda options, kind: 32 if kind == CTC and (options.lm or options.hotwords) else 1,
        limits=(1, 1000),
    )
    lm: str | os.PathLike[str] | None = option(None, "CTC: an ARPA or KenLM file, or auto for the model's own", [CTC])
    lm_weight: float | None = option(
        None, "of its log probabilities; default: 0.4", [CTC], usual=_with_lm(0.4), limits=(0.0, 100.0)
    )
    word_bonus: float | None = option(
        None, "added for each word, with --lm; default: 0.5", [CTC], usual=_with_lm(0.5), limits=(-100.0, 100.0)
    )
    window_seconds: float | None = option(
        None,
        "take longer clips in windows of this length; default: those over 40 s, in 8 s for CTC and else in 20 s",
        ENCODERS,
        usual=lambda options, kind: 20.0 if kind in (TRANSDUCER, VECTORS) else 8.0,
        limits=(1.0, 600.0),
    )
    whole_seconds: float | None = option(None, None, ENCODERS, usual=lambda options, _: options.window_seconds or 40.0)
    """The longest clip that goes through the model in one pass."""

    def __post_init__(self) -> None:
        """Checks the values, and gives each one form: a tuple for several, and None for an empty prompt."""
        super().__post_init__()
        hotwords, languages = _flat(self.hotwords), _flat(self.languages)
        if self.hotwords_file is not None:
            from ..data.text.files import read_lines

            hotwords += read_lines(Path(self.hotwords_file).expanduser(), None)
        if not all(isinstance(each, str) for each in [self.prompt or "", self.language or "", *hotwords, *languages]):
            raise UsageError("The prompt, a hotword or a language is not text. Pass a string, or a list of strings.")
        phrases = (" ".join(part.split()) for each in hotwords for part in re.split(r"[,;\n\uff0c\u3001]", each))
        vars(self).update(
            hotwords=tuple(dict.fromkeys(filter(None, phrases))),
            hotwords_file=None,
            languages=tuple(dict.fromkeys(each.strip() for each in languages)),
            prompt=self.prompt if (self.prompt or "").strip() else None,
        )
        if self.temperature is not None:
            if not 0 < len(self.temperatures) <= _MOST_TEMPERATURES:
                raise UsageError(f"There are {len(self.temperatures)} temperatures. Give 1 to {_MOST_TEMPERATURES}.")
            vars(self).update(temperature=tuple(map(float, self.temperatures)))
        if self.language and self.languages:
            raise UsageError("--language names the language, and --languages has it detected. Drop one of them.")
        for name in ("lm_weight", "word_bonus") if self.lm is None else ():
            if not self.is_default(name):
                raise UsageError(f"--{name} weighs a language model. Add --lm, or drop it.")

    def updated(self, keywords: dict[str, Any]) -> "DecodingOptions":
        """A language replaces earlier candidates, and the other way round."""
        names_one = keywords.get("language") or keywords.get("languages")
        return Options.updated(replace(self, language=None, languages=()) if names_one else self, keywords)

    def resolved(self, kind: str, warnings: list[str] | None = None) -> "DecodingOptions":
        # Not for a client's hotwords, which must not show what files the server has.
        for name in self.hotwords if warnings is None else ():
            if re.search(r"[./]", name) and os.path.isfile(os.path.expanduser(name)):
                raise UsageError(f"The hotword {name} is a file. To use its lines, name it with --hotwords_file.")
        return Options.resolved(self, kind, warnings)

    @property
    def temperatures(self) -> list[float]:
        return _flat(self.temperature)


@dataclass(frozen=True)
class RunOptions(Options):
    """How a model runs. These are fixed once it is loaded."""

    device: Any = option("auto", "default: the best one present", EVERY_KIND, choices=["auto", "hpu", "cuda", "cpu"])
    dtype: Any = option("auto", "default: bfloat16 where it is native", EVERY_KIND, choices=["auto", *PRECISIONS])
    fp8_target: str | None = option(None, "whose FP8 to emulate; default: gaudi2", (*TEXT, ALIGN), choices=FP8_TARGETS)
    batch_size: int | None = option(None, "clips per batch; default: the device's best", EVERY_KIND, limits=(1, 65_536))
    workers: int | None = option(
        None,
        "processes that prepare audio, and on a CPU run the model; default: one per core",
        EVERY_KIND,
        limits=(0, 512),
    )
    graphs: bool = option(True, "on a card, use neither HPU graphs nor torch.compile", EVERY_KIND)
    cuda_graphs: bool = option(False, "on a GPU, pad to a few shapes and replay CUDA graphs", EVERY_KIND)


@dataclass(frozen=True)
class CueOptions(Options):
    """The limits of subtitles. The defaults are those of broadcasters."""

    max_line_width: int = option(42, "characters in a line of subtitles; default: 42", limits=(8, 200))
    max_line_count: int = option(2, "lines in a subtitle; default: 2", limits=(1, 10))
    max_cue_seconds: float = option(7.0, "how long one may stay; default: 7", limits=(1.0, 60.0))


def _flat(value: Any) -> list[Any]:
    if isinstance(value, str | bytes) or not hasattr(value, "__iter__"):
        return [] if value is None else [value]
    return [item for each in value for item in _flat(each)]
