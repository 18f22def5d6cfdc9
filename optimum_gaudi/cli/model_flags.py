"""The flags that say how a model runs and decodes."""

import argparse
import re
from functools import partial
from typing import Any

from ..errors import UsageError
from ..execution.precisions import FLOATS, FP8_TARGETS, PRECISIONS
from .parser import Parser, StoreOnce

DECODING: tuple[str, ...] = (
    "language",
    "task",
    "no_vad",
    "temperature",
    "beam_size",
    "prompt",
    "hotwords",
    "word_timestamps",
)
DECODING += ("lm", "lm_weight", "word_bonus")
"""Each is None unless it is given, as in a job from before it existed."""


def add_model_flags(parser: Parser, more: str = "", transcribes: bool = True, decodes: bool = True) -> None:
    parser.flag("model", action="append", required=True, help=f"a checkpoint folder, or a name on the Hub{more}")
    eight_bits = "int8 is for a CPU, and float8 for what calibrate wrote; " if transcribes else ""
    parser.flag(
        "dtype",
        choices=["auto", *(PRECISIONS if transcribes else FLOATS)],
        default="auto",
        help=f"{eight_bits}default: bfloat16 where it is native",
    )
    parser.flag("batch_size", type=int, metavar="N", help="clips per batch; default: what suits the device")
    parser.flag("no_graphs", action="store_true", help="on a card, use neither HPU graphs nor torch.compile")
    parser.flag("cuda_graphs", action="store_true", help="on a GPU, pad to a few shapes and replay CUDA graphs")
    parser.flag("window_seconds", type=float, metavar="S", help="hear longer clips in windows of this length")
    if transcribes:
        parser.flag("fp8_target", choices=FP8_TARGETS, help="whose FP8 to emulate without a card; default: gaudi2")
    if transcribes and decodes:
        _add_decoding_flags(parser)


def add_timestamps_flag(parser: Parser) -> None:
    parser.flag(
        "timestamps", action="store_true", help="Whisper: time the segments of short clips too, as subtitles do"
    )


def _add_decoding_flags(parser: Parser) -> None:
    parser.flag(
        "language",
        help="the adapter of an MMS checkpoint, or for Whisper the language; default: each row's, else detected",
    )
    parser.flag("task", choices=["transcribe", "translate"], help="Whisper: translate writes English")
    parser.flag("no_vad", action="store_true", default=None, help="Whisper: hear everything, also what is not speech")
    parser.flag(
        "temperature",
        nargs="+",
        type=_numbers,
        action=_Joined,
        metavar="T",
        help="Whisper: those to try in turn for a window that fails; default: 0 0.2 0.4 0.6 0.8 1",
    )
    parser.flag("beam_size", type=int, metavar="N", help="default: 1 for Whisper, and 32 with --lm or --hotwords")
    parser.flag("prompt", metavar="TEXT", help="Whisper: text whose style and spellings every window is to follow")
    parser.flag("hotwords", nargs="+", action="extend", metavar="WORD", help="names and terms to expect")
    parser.flag("word_timestamps", action="store_true", default=None, help="Whisper: time each word, as CTC models do")
    parser.flag(
        "lm", metavar="FILE", help="CTC: an n-gram model, as ARPA or a KenLM binary; auto is the checkpoint's own"
    )
    parser.flag("lm_weight", type=float, metavar="X", help="of its log probabilities; default: 0.4")
    parser.flag("word_bonus", type=float, metavar="X", help="added for each word, with --lm; default: 0.5")


class _Joined(StoreOnce):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        super().__call__(parser, namespace, [number for numbers in values for number in numbers])


def _numbers(text: str) -> list[float]:
    """One, or a list such as 0,0.2. Two whole numbers around a comma may as well be one decimal."""
    if re.fullmatch(r"\d+,\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is ambiguous. Write a decimal with a point, and a list with spaces")
    try:
        return [float(part) for part in text.strip("[]()").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number. Name the inputs before this flag") from None


def sole_model(options: argparse.Namespace) -> str:
    if len(set(options.model)) > 1:
        raise UsageError(f"--model is given twice, with different values. {options.command} takes one, so give one.")
    return options.model[0]


def decoding_options(options: argparse.Namespace) -> Any:
    from ..inference.options import DecodingOptions

    return DecodingOptions(
        options.window_seconds,
        options.language,
        options.task,
        timestamps=getattr(options, "timestamps", False),
        vad=not options.no_vad,
        temperature=options.temperature,
        beam_size=options.beam_size,
        prompt=options.prompt,
        hotwords=options.hotwords,
        word_timestamps=bool(options.word_timestamps),
        lm=options.lm,
        lm_weight=options.lm_weight,
        word_bonus=options.word_bonus,
    )


def transcribing_model(name: str, options: argparse.Namespace) -> Any:
    from ..inference.jobs.commands import transcribing
    from ..inference.jobs.crew import Model

    keywords = running(options) | vars(decoding_options(options))
    return Model(name, partial(transcribing, name, fp8_target=options.fp8_target, **keywords))


def loader_of(name: str, options: argparse.Namespace) -> Any:
    """For a model that writes no text."""
    from ..inference.vectors.loading import Loader

    refuse_flags(options, f"{name}, which writes no text", *DECODING, "fp8_target")
    return Loader(name, window_seconds=options.window_seconds, **running(options))


def refuse_flags(options: argparse.Namespace, model: str, *names: str) -> None:
    for name in names:
        if getattr(options, name, None) is not None:
            raise UsageError(f"--{name} does not apply to {model}. Drop it.")


def precision_of(name: str, options: argparse.Namespace) -> Any:
    from ..backends import select_backend
    from ..checkpoints import Checkpoint
    from ..inference.precision import Precision

    return Precision.choose(select_backend(options.device), options.dtype, options.fp8_target, Checkpoint(name))


def running(options: argparse.Namespace) -> dict[str, Any]:
    passed_on = {name: getattr(options, name) for name in ("device", "dtype", "batch_size", "cuda_graphs")}
    return passed_on | {"graphs": not options.no_graphs}
