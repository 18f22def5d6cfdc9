"""`optimum-gaudi transcribe` and `optimum-gaudi evaluate`."""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from .parser import Parser


def add_transcribe(commands: Any) -> Parser:
    parser = commands.add_parser("transcribe", help="turn audio files, folders or a corpus into text")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="an audio file, a folder of them, or a corpus")
    _add_model_flags(parser)
    parser.flag("format", choices=["txt", "jsonl"], help="default: as --output ends, else txt")
    parser.flag("output", type=Path, help="a folder, or a file that ends in .txt or .jsonl; default: standard output")
    parser.flag("overwrite", action="store_true", help="replace files that --output already holds")
    parser.flag("split", help="only this split of a corpus, or several joined with +")
    parser.set_defaults(run=_transcribe)
    return parser


def add_evaluate(commands: Any) -> Parser:
    parser = commands.add_parser("evaluate", help="word and character error rates on a corpus")
    parser.add_argument("data", metavar="DATA", help="a folder in the LibriSpeech layout, or one with a metadata.csv")
    _add_model_flags(parser)
    parser.flag("text_column_name", metavar="NAME", help="default: text, sentence, transcription or transcript")
    parser.flag("split", help="a split, or several joined with +; default: test, else validation, else all")
    parser.flag("json", action="store_true", help="print the result as one JSON object")
    parser.set_defaults(run=_evaluate)
    return parser


def _add_model_flags(parser: Parser) -> None:
    parser.flag("model", required=True, help="a checkpoint folder, or a name on the Hugging Face Hub")
    parser.flag(
        "dtype", choices=["auto", "float32", "bfloat16"], default="auto", help="default: bfloat16 where it is native"
    )
    parser.flag("batch_size", type=int, metavar="N", help="clips per batch; default: what suits the device")
    parser.flag("no_graphs", action="store_true", help="on a card, use neither HPU graphs nor torch.compile")
    parser.flag("audio_column_name", metavar="NAME", help="default: file_name, audio or path")


def _loader(options: argparse.Namespace) -> Callable[[], Any]:
    from ..inference.transcriber import Transcriber

    return partial(
        Transcriber.from_pretrained,
        options.model,
        device=options.device,
        dtype=options.dtype,
        batch_size=options.batch_size,
        graphs=not options.no_graphs,
    )


def _transcribe(options: argparse.Namespace) -> None:
    from ..recipes.transcription import transcribe

    transcribe(
        options.inputs,
        _loader(options),
        sys.stdout,
        split=options.split,
        audio_column=options.audio_column_name,
        format=options.format,
        output=options.output and options.output.expanduser(),
        overwrite=options.overwrite,
    )


def _evaluate(options: argparse.Namespace) -> None:
    from ..data.readers import Columns
    from ..recipes.transcription import evaluate

    columns = Columns(options.audio_column_name, options.text_column_name)
    result = evaluate(options.data, _loader(options), split=options.split, columns=columns)
    if options.json:
        print(json.dumps(result))
        return
    print(f"WER {result['wer']:.2%}, CER {result['cer']:.2%} on {result['clips']} clips")
    print(
        f"{result['audio_seconds']:.1f} s of audio at {result['rtfx']:.1f} times real time; "
        f"{result['shapes']} shapes, {result['padding']:.1%} padding"
    )
