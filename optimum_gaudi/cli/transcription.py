"""`optimum-gaudi transcribe` and `optimum-gaudi evaluate`."""

import argparse
import json
import math
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..execution.precisions import FP8_TARGETS, PRECISIONS
from ..log import logger
from ..printable import printable
from .corpus import DATA_HELP, EACH, add_corpus_flags, read_options
from .parser import Parser

# The flags that change a transcript, apart from rounding.
_SETTINGS = ("channel", "window_seconds", "language", "task", "timestamps")
# Each is None unless it is given, as in a job from before it existed.
_LATER_SETTINGS = ("no_vad", "temperature", "beam_size", "prompt", "hotwords", "word_timestamps")


def add_transcribe(commands: Any) -> Parser:
    parser = commands.add_parser("transcribe", help="turn audio files, folders or a corpus into text")
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="an audio or video file, a folder, a corpus, or - for standard input"
    )
    _add_model_flags(parser, "")
    parser.flag("format", choices=["txt", "jsonl", "srt", "vtt"], help="default: as --output ends, else txt")
    parser.flag("output", type=_path, help="a folder, or a file that ends in a format's name; default: standard output")
    parser.flag("overwrite", action="store_true", help="replace what --output holds, instead of skipping finished work")
    parser.flag("split", help="only this split of a corpus, or several joined with +")
    parser.flag(
        "timestamps", action="store_true", help="Whisper: time the segments of short clips too, as subtitles do"
    )
    add_corpus_flags(parser, with_text=False)
    parser.set_defaults(run=_transcribe)
    return parser


def add_evaluate(commands: Any) -> Parser:
    parser = commands.add_parser("evaluate", help="word and character error rates on a corpus")
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    _add_model_flags(parser, "; repeat it to compare models")
    parser.flag("split", help="a split, several joined with +, or all; default: test, else validation, else all")
    add_corpus_flags(parser, with_text=True)
    parser.flag(
        "normalization",
        choices=["standard", "english", "none"],
        default="standard",
        help="english is Whisper's, as in published figures; none counts case and punctuation",
    )
    parser.flag("worst", type=int, default=5, metavar="N", help="show the N clips with most errors; default: 5")
    parser.flag("output", type=_path, metavar="FILE", help="write each clip's result to this .csv or .jsonl file")
    parser.flag("overwrite", action="store_true", help="replace that file")
    parser.flag("json", action="store_true", help="print the result as one JSON object")
    parser.set_defaults(run=_evaluate)
    return parser


def _add_model_flags(parser: Parser, more: str) -> None:
    parser.flag("model", action="append", required=True, help=f"a checkpoint folder, or a name on the Hub{more}")
    parser.flag(
        "dtype",
        choices=["auto", *PRECISIONS],
        default="auto",
        help="int8 is for a CPU, and float8 for what calibrate wrote; default: bfloat16 where it is native",
    )
    parser.flag("fp8_target", choices=FP8_TARGETS, help="whose FP8 to emulate without a card; default: gaudi2")
    parser.flag("batch_size", type=int, metavar="N", help="clips per batch; default: what suits the device")
    parser.flag("no_graphs", action="store_true", help="on a card, use neither HPU graphs nor torch.compile")
    parser.flag("cuda_graphs", action="store_true", help="on a GPU, pad to a few shapes and replay CUDA graphs")
    parser.flag("window_seconds", type=float, metavar="S", help="hear longer clips in windows of this length")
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
    parser.flag("beam_size", type=int, metavar="N", help="Whisper: search with so many beams; default: 1, or greedy")
    parser.flag("prompt", metavar="TEXT", help="Whisper: text whose style and spellings every window is to follow")
    parser.flag("hotwords", nargs="+", action="extend", metavar="WORD", help="Whisper: names and terms to expect")
    parser.flag("word_timestamps", action="store_true", default=None, help="Whisper: time each word, as CTC models do")


class _Joined(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, [number for numbers in values for number in numbers])


def _numbers(text: str) -> list[float]:
    """One, or a list such as 0,0.2. Two whole numbers around a comma may as well be one decimal."""
    if re.fullmatch(r"\d+,\d+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is ambiguous. Write a decimal with a point, and a list with spaces")
    try:
        return [float(part) for part in text.strip("[]()").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number. Name the inputs before this flag") from None


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _model(name: str, options: argparse.Namespace) -> Any:
    from ..inference.jobs.commands import Model
    from ..inference.options import DecodingOptions
    from ..inference.transcriber import Transcriber

    decoding = DecodingOptions(
        options.window_seconds,
        options.language,
        options.task,
        timestamps=getattr(options, "timestamps", False),
        vad=not options.no_vad,
        temperature=options.temperature,
        beam_size=1 if options.beam_size is None else options.beam_size,
        prompt=options.prompt,
        hotwords=options.hotwords,
        word_timestamps=bool(options.word_timestamps),
    )
    load = partial(
        Transcriber.from_pretrained,
        name,
        device=options.device,
        dtype=options.dtype,
        fp8_target=options.fp8_target,
        batch_size=options.batch_size,
        graphs=not options.no_graphs,
        cuda_graphs=options.cuda_graphs,
        **vars(decoding),
    )
    return Model(name, load)


def _precision(name: str, options: argparse.Namespace) -> Any:
    from ..backends import select_backend
    from ..checkpoints import Checkpoint
    from ..inference.precision import Precision

    return Precision.choose(select_backend(options.device), options.dtype, options.fp8_target, Checkpoint(name))


def _transcribe(options: argparse.Namespace) -> int:
    from ..checkpoints import Checkpoint
    from ..inference.jobs.commands import transcribe

    options.timestamps |= (options.format or getattr(options.output, "suffix", "")[1:].lower()) in ("srt", "vtt")
    if len(set(options.model)) > 1:
        logger.warning("transcribe takes one --model, so only the last is used: %s.", options.model[-1])
    model = _model(options.model[-1], options)
    settings = {name: getattr(options, name) for name in (*_SETTINGS, *_LATER_SETTINGS)}
    settings["precision"] = _precision(model.name, options).identity()
    if Checkpoint(model.name).port().recognition_task == "seq2seq":
        settings["vad_and_fallback"] = True
    failures = transcribe(
        options.inputs,
        model,
        sys.stdout,
        read_options(options),
        settings,
        split=options.split,
        by_channel=options.channel == EACH,
        format=options.format,
        output=options.output,
        overwrite=options.overwrite,
    )
    return int(failures > 0)


def _evaluate(options: argparse.Namespace) -> int:
    from ..checkpoints import Checkpoint
    from ..inference.jobs.commands import evaluate

    for name in options.model[1:]:  # Or a slip in its name would show only after the others have run.
        Checkpoint(name).config()
        if (file := _precision(name, options).config.file) is not None:
            raise UsageError(f"QUANT_CONFIG keeps one model's measurements, in {file}. Give one --model, or unset it.")
    passed_on = {name: getattr(options, name) for name in ("split", "normalization", "worst", "output", "overwrite")}
    result = evaluate(
        options.data, [_model(name, options) for name in options.model], read_options(options), **passed_on
    )
    describe = _side_by_side if "models" in result else _as_text
    print(json.dumps(result) if options.json else "\n".join(map(printable, describe(result))))
    return int(bool(result["failed"]))


def _side_by_side(result: dict[str, Any]) -> list[str]:
    width = max(len(each["model"]) for each in result["models"])
    lines = [f"{'Model':<{width}} {'WER':>8} {'CER':>8} {'Speed':>9}"]
    lines += ["{model:<{0}} {wer:8.2%} {cer:8.2%} {rtfx:8.1f}x".format(width, **each) for each in result["models"]]
    lines += ["", f"Differences in points, with {result['confidence']:.0%} intervals from resampling the clips"]
    for each in result["differences"]:
        lines.append(f"{each['model']} minus {each['against']}")
        for name in ("wer", "cer"):
            low, high = each[f"{name}_interval"] or (-math.inf, math.inf)
            verdict = "which may be chance" if low <= 0 <= high else "fewer errors" if high < 0 else "more errors"
            lines.append(f"  {name.upper()} {100 * each[name]:+.2f} ({100 * low:+.2f} to {100 * high:+.2f}), {verdict}")
    lines += ["", "{clips} clips, {words} words. Text normalization {normalization}".format(**result["models"][0])]
    return lines + _failures(result)


def _failures(result: dict[str, Any]) -> list[str]:
    count = len(result["failed"])
    return [f"{count} more clips could not be scored, and are in none of these figures"] if count else []


def _as_text(result: dict[str, Any]) -> list[str]:
    lines = [
        "WER {wer:.2%}, CER {cer:.2%} on {clips} clips",
        "{substitutions} substitutions, {deletions} deletions and {insertions} insertions in {words} words",
        "{audio_seconds:.1f} s of audio at {rtfx:.1f} times real time; {shapes} shapes, {padding:.1%} padding",
        "Text normalization {normalization}",
    ]
    lines = [line.format(**result) for line in lines] + _failures(result)
    for row in result["worst"]:
        errors = row["substitutions"] + row["deletions"] + row["insertions"]
        lines += ["", f"{row['id']}: {errors} errors in {row['words']} words"]
        lines += [f"  {line}" for line in row["alignment"].split("\n")[:12]]
    return lines
