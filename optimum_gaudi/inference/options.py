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
from typing import Any, NamedTuple, TypeVar

from ..errors import UsageError
from ..execution.precisions import FP8_TARGETS, PRECISIONS

CTC, WHISPER, ALIGN, VECTORS = "a CTC model", "Whisper", "align", "a model that writes no text"
"""The kinds of pipeline, as messages name them."""
TEXT, ENCODERS = (CTC, WHISPER), (CTC, ALIGN, VECTORS)
EVERY_KIND = (*TEXT, ALIGN, VECTORS)
MOST_WHISPER_BEAMS = 32
_MOST_BEAMS, _HOTTEST, _MOST_TEMPERATURES = 1000, 2, 20
_Options = TypeVar("_Options", bound="Options")


class Option(NamedTuple):
    help: str | None
    """None for one that has neither a flag nor a keyword, and that only a resumed job sets."""
    kinds: Sequence[str] = TEXT
    server_fields: Sequence[str] = ()
    """The names under which a request may send it."""
    resolve: Callable[[Any, str], Any] | None = None
    """Gives the value that None stands for, from the other options and the kind of pipeline."""
    limits: tuple[float, float] | None = None
    argument: Mapping[str, Any] = {}
    """For argparse."""


def option(default: Any, help: str | None, kinds: Sequence[str] = TEXT, **keywords: Any) -> Any:
    """A dataclass field. The `keywords` are those of `Option`, and any of argparse's."""
    own = {name: keywords.pop(name) for name in Option._fields if name in keywords}
    return field(default=default, metadata={"option": Option(help, kinds, **own, argument=keywords)})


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
            if declared.limits and (value := getattr(self, name)) is not None:
                (least, most), is_whole = declared.limits, declared.argument["type"] is int
                if not (isinstance(value, Integral if is_whole else Real) and least <= float(value) <= most):
                    raise UsageError(
                        f"--{name} is {value!r}. Give a {'whole ' * is_whole}number from {least} to {most}."
                    )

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
            elif kind in declared.kinds and declared.resolve and self.is_default(name):
                values[name] = declared.resolve(self, kind)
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


@dataclass(frozen=True)
class DecodingOptions(Options):
    """The choices that change a result."""

    language: str | None = option(
        None,
        "the adapter of an MMS checkpoint, or for Whisper the language; default: each row's, else detected",
        (*TEXT, ALIGN),
        server_fields=["language"],
    )
    languages: Sequence[str] = option(
        (), "Whisper: detect the language among these only", server_fields=["languages"], nargs="+", metavar="L"
    )
    row_languages: bool = option(True, None, (*TEXT, ALIGN))
    """Whether a corpus's language column counts."""
    task: str | None = option(None, "Whisper: translate writes English", choices=["transcribe", "translate"])
    timestamps: bool = option(False, "Whisper: time the segments of short clips too, as subtitles do")
    word_timestamps: bool = option(False, "Whisper: time each word, as CTC models do")
    vad: bool = option(True, "Whisper: decode everything, also what is not speech", [WHISPER])
    temperature: float | Sequence[float] | None = option(
        None,
        "Whisper: those to try in turn for a window that fails; default: 0 0.2 0.4 0.6 0.8 1",
        [WHISPER],
        server_fields=["temperature"],
        resolve=lambda options, kind: (0, 0.2, 0.4, 0.6, 0.8, 1),
        type=_numbers,
        nargs="+",
        metavar="T",
    )
    prompt: str | None = option(
        None, "Whisper: text whose style and spellings to follow", [WHISPER], server_fields=["prompt"], metavar="TEXT"
    )
    hotwords: Sequence[str] = option(
        (), "names and terms to expect", server_fields=["keywords", "hotwords"], nargs="+", action="extend"
    )
    beam_size: int | None = option(
        None,
        "default: 1 for Whisper, and 32 with --lm or --hotwords",
        resolve=lambda options, kind: 32 if kind == CTC and (options.lm or options.hotwords) else 1,
        type=int,
        metavar="N",
    )
    lm: str | os.PathLike[str] | None = option(
        None, "CTC: an n-gram model, as ARPA or a KenLM binary; auto is the checkpoint's own", [CTC], metavar="FILE"
    )
    lm_weight: float | None = option(
        None,
        "of its log probabilities; default: 0.4",
        [CTC],
        resolve=lambda options, kind: 0.4 if options.lm else None,
        limits=(0, 100),
        type=float,
        metavar="X",
    )
    word_bonus: float | None = option(
        None,
        "added for each word, with --lm; default: 0.5",
        [CTC],
        resolve=lambda options, kind: 0.5 if options.lm else None,
        limits=(-100, 100),
        type=float,
        metavar="X",
    )
    window_seconds: float | None = option(
        None,
        "take longer clips in windows of this length; default: those over 40 s, in 8 s for text and else in 20 s",
        ENCODERS,
        resolve=lambda options, kind: 20.0 if kind == VECTORS else 8.0,
        limits=(1, 600),
        type=float,
        metavar="S",
    )
    whole_seconds: float | None = option(
        None, None, ENCODERS, resolve=lambda options, _: options.window_seconds or 40.0
    )
    """The longest clip that goes through the model in one pass."""

    def __post_init__(self) -> None:
        """Checks the values, and gives each one form: a tuple for several, and None for an empty prompt."""
        super().__post_init__()
        hotwords, languages = _flat(self.hotwords), _flat(self.languages)
        if not all(isinstance(each, str) for each in [self.prompt or "", self.language or "", *hotwords, *languages]):
            raise UsageError("The prompt, a hotword or a language is not text. Pass a string, or a list of strings.")
        phrases = (" ".join(part.split()) for each in hotwords for part in re.split(r"[,;\n\uff0c\u3001]", each))
        vars(self).update(
            hotwords=tuple(dict.fromkeys(filter(None, phrases))),
            languages=tuple(dict.fromkeys(each.strip() for each in languages)),
            prompt=self.prompt if (self.prompt or "").strip() else None,
        )
        if self.temperature is not None:
            given = _flat(self.temperature)
            are_sound = all(isinstance(each, Real) and 0 <= float(each) <= _HOTTEST for each in given)
            if not (are_sound and 0 < len(given) <= _MOST_TEMPERATURES):
                raise UsageError(
                    f"The temperature is {given}. Give 1 to {_MOST_TEMPERATURES} numbers from 0 to {_HOTTEST}."
                )
            vars(self).update(temperature=tuple(map(float, given)))
        self.check_beams(_MOST_BEAMS)
        if self.language and self.languages:
            raise UsageError("--language names the language, and --languages has it detected. Drop one of them.")
        for name in ("lm_weight", "word_bonus") if self.lm is None else ():
            if not self.is_default(name):
                raise UsageError(f"--{name} weighs a language model. Add --lm, or drop it.")

    def updated(self, keywords: dict[str, Any]) -> "DecodingOptions":
        """A language replaces earlier candidates, and the other way round."""
        names_one = keywords.get("language") or keywords.get("languages")
        return Options.updated(replace(self, language=None, languages=()) if names_one else self, keywords)

    @property
    def temperatures(self) -> list[float]:
        return _flat(self.temperature)

    def check_beams(self, most: int) -> None:
        if self.beam_size is not None and not (isinstance(self.beam_size, Integral) and 1 <= self.beam_size <= most):
            raise UsageError(
                f"The beam size is {self.beam_size!r}. Choose a whole number from 1 to {MOST_WHISPER_BEAMS} "
                f"for Whisper, or to {_MOST_BEAMS} for a CTC model."
            )


@dataclass(frozen=True)
class RunOptions(Options):
    """How a model runs. These are fixed once it is loaded."""

    device: Any = option("auto", "default: the best one present", EVERY_KIND, choices=["auto", "hpu", "cuda", "cpu"])
    dtype: Any = option(
        "auto",
        "int8 is for text on a CPU, and float8 for what calibrate wrote; default: bfloat16 where it is native",
        EVERY_KIND,
        choices=["auto", *PRECISIONS],
    )
    fp8_target: str | None = option(
        None, "whose FP8 to emulate without a card; default: gaudi2", (*TEXT, ALIGN), choices=FP8_TARGETS
    )
    batch_size: int | None = option(
        None, "clips per batch; default: what suits the device", EVERY_KIND, limits=(1, 65_536), type=int, metavar="N"
    )
    graphs: bool = option(True, "on a card, use neither HPU graphs nor torch.compile", EVERY_KIND)
    cuda_graphs: bool = option(False, "on a GPU, pad to a few shapes and replay CUDA graphs", EVERY_KIND)


def _flat(value: Any) -> list[Any]:
    if isinstance(value, str | bytes) or not hasattr(value, "__iter__"):
        return [] if value is None else [value]
    return [item for each in value for item in _flat(each)]
