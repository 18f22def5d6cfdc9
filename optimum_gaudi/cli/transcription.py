"""`optimum-gaudi transcribe` and `optimum-gaudi evaluate`."""

import argparse
import json
import sys
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..execution.precisions import PRECISIONS
from .corpus import DATA_HELP, add_corpus_flags, read_options
from .parser import Parser

# The flags that change a transcript, apart from rounding.
_SETTINGS = ("channel", "window_seconds", "language", "task", "timestamps")


def add_transcribe(commands: Any) -> Parser:
    parser = commands.add_parser("transcribe", help="turn audio files, folders or a corpus into text")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="an audio or video file, a folder, or a corpus")
    _add_model_flags(parser)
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
    _add_model_flags(parser)
    parser.flag("split", help="a split, or several joined with +; default: test, else validation, else all")
    add_corpus_flags(parser, with_text=True)
    parser.flag(
        "normalization", choices=["standard", "none"], default="standard", help="none counts case and punctuation"
    )
    parser.flag("worst", type=int, default=5, metavar="N", help="show the N clips with most errors; default: 5")
    parser.flag("output", type=_path, metavar="FILE", help="write each clip's result to this .csv or .jsonl file")
    parser.flag("overwrite", action="store_true", help="replace that file")
    parser.flag("json", action="store_true", help="print the result as one JSON object")
    parser.set_defaults(run=_evaluate)
    return parser


def _add_model_flags(parser: Parser) -> None:
    parser.flag("model", required=True, help="a checkpoint folder, or a name on the Hugging Face Hub")
    parser.flag("dtype", choices=["auto", *PRECISIONS], default="auto", help="default: bfloat16 where it is native")
    parser.flag("batch_size", type=int, metavar="N", help="clips per batch; default: what suits the device")
    parser.flag("no_graphs", action="store_true", help="on a card, use neither HPU graphs nor torch.compile")
    parser.flag("cuda_graphs", action="store_true", help="on a GPU, pad to a few shapes and replay CUDA graphs")
    parser.flag("window_seconds", type=float, metavar="S", help="hear longer clips in windows of this length")
    parser.flag("language", help="the adapter of an MMS checkpoint, or for Whisper the language; default: detected")
    parser.flag("task", choices=["transcribe", "translate"], help="Whisper: translate writes English")


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _loader(options: argparse.Namespace) -> Callable[[], Any]:
    from ..inference.transcriber import Transcriber

    return partial(
        Transcriber.from_pretrained,
        options.model,
        device=options.device,
        dtype=options.dtype,
        batch_size=options.batch_size,
        graphs=not options.no_graphs,
        cuda_graphs=options.cuda_graphs,
        window_seconds=options.window_seconds,
        language=options.language,
        task=options.task,
        timestamps=getattr(options, "timestamps", False),
    )


def _transcribe(options: argparse.Namespace) -> int:
    from ..inference.jobs.commands import transcribe

    options.timestamps |= (options.format or getattr(options.output, "suffix", "")[1:].lower()) in ("srt", "vtt")
    model = str(Path(options.model).resolve()) if Path(options.model).exists() else options.model
    failures = transcribe(
        options.inputs,
        _loader(options),
        sys.stdout,
        read_options(options),
        {"model": model} | {name: getattr(options, name) for name in _SETTINGS},
        split=options.split,
        format=options.format,
        output=options.output,
        overwrite=options.overwrite,
    )
    return int(failures > 0)


def _evaluate(options: argparse.Namespace) -> int:
    from ..inference.jobs.commands import evaluate

    passed_on = {name: getattr(options, name) for name in ("split", "normalization", "worst", "output", "overwrite")}
    result = evaluate(options.data, _loader(options), read_options(options), **passed_on)
    print(json.dumps(result) if options.json else _as_text(result))
    return int(bool(result["failed"]))


def _as_text(result: dict[str, Any]) -> str:
    lines = [
        "WER {wer:.2%}, CER {cer:.2%} on {clips} clips",
        "{substitutions} substitutions, {deletions} deletions and {insertions} insertions in {words} words",
        "{audio_seconds:.1f} s of audio at {rtfx:.1f} times real time; {shapes} shapes, {padding:.1%} padding",
        "Text normalization {normalization}",
    ]
    lines = [line.format(**result) for line in lines]
    if result["failed"]:
        lines.append(f"{len(result['failed'])} more clips could not be scored, and are in none of these figures")
    for row in result["worst"]:
        alignment = "\n".join(row["alignment"].splitlines()[:12])
        errors = row["substitutions"] + row["deletions"] + row["insertions"]
        lines += ["", f"{row['id']}: {errors} errors in {row['words']} words", textwrap.indent(alignment, "  ")]
    return "\n".join(lines)
