"""`optimum-gaudi transcribe`, `align`, `classify` and `embed`."""

import argparse
from collections.abc import Collection
from typing import Any

from ..inference.options import ALIGN, TEXT, VECTORS, CueOptions
from .corpus import add_corpus_flags
from .launcher import add_spreading_flags, shared
from .model_flags import add_flags, add_model_flags, keywords_of, sole_model
from .parser import Parser

_FILE_OR_FOLDER = "a folder, or a file that ends in a format's name; default: standard output"
_AUDIO = "an audio or video file, a folder, a corpus or tar shards, by path or URL; or - for standard input"


def add_transcribe(commands: Any) -> Parser:
    parser = _add_job(commands, "transcribe", "turn audio files, folders or a corpus into text", TEXT)
    parser.flag("format", choices=["txt", "jsonl", "srt", "vtt"], help="default: as --output ends, else txt")
    parser.flag("output", help=_FILE_OR_FOLDER)
    add_flags(parser, TEXT, CueOptions)
    return _with_reading(parser)


def add_align(commands: Any) -> Parser:
    inputs = "a corpus, or a recording with a .txt of its name beside it"
    parser = _add_job(commands, "align", "find when each word of a known transcript is said", [ALIGN], inputs)
    formats = ["jsonl", "srt", "vtt", "textgrid", "ctm"]
    parser.flag("format", type=str.lower, choices=formats, help="default: as --output ends, else jsonl")
    parser.flag("output", help=_FILE_OR_FOLDER)
    parser.flag("cut", metavar="DIR", help="also write sentence-sized clips, as a corpus for finetune")
    add_flags(parser, TEXT, CueOptions)
    return _with_reading(parser, with_text=True)


def add_classify(commands: Any) -> Parser:
    parser = _add_job(commands, "classify", "give each clip its likeliest labels, with scores", [VECTORS])
    parser.flag("top_k", type=int, default=5, metavar="N", help="labels per clip; default: 5")
    parser.flag("format", choices=["txt", "jsonl"], help="default: as --output ends, else txt")
    parser.flag("output", help=_FILE_OR_FOLDER)
    return _with_reading(parser)


def add_embed(commands: Any) -> Parser:
    parser = _add_job(commands, "embed", "write each clip's speaker vector or features", [VECTORS])
    parser.flag(
        "layer",
        type=int,
        metavar="N",
        help="0 is the first layer's input; default: the speaker vector if the model has one, else its output",
    )
    parser.flag("pool", choices=["mean", "none"], help="none keeps every frame; default: mean")
    parser.flag(
        "output",
        default="embeddings",
        metavar="DIR",
        help="gets a .npy file per clip and index.jsonl; default: embeddings",
    )
    return _with_reading(parser)


def _add_job(commands: Any, name: str, summary: str, kinds: Collection[str], inputs: str = _AUDIO) -> Parser:
    parser = commands.add_parser(name, help=summary)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=inputs)
    add_model_flags(parser, kinds)
    parser.set_defaults(run=shared(_run))
    return parser


def _with_reading(parser: Parser, with_text: bool = False) -> Parser:
    parser.flag("overwrite", action="store_true", help="replace earlier results, instead of skipping finished work")
    parser.flag("split", help="only this split of a corpus, or several joined with +")
    add_corpus_flags(parser, with_text)
    add_spreading_flags(parser)
    return parser


def _run(options: argparse.Namespace, ranks: Any) -> int:
    from ..jobs import commands

    summary = getattr(commands, options.command)(sole_model(options), ranks=ranks, **keywords_of(options))
    return int(bool(summary["failed"] or summary["outdated"]))
