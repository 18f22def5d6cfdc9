"""`optimum-gaudi transcribe`, `classify` and `embed`."""

import argparse
import os
import sys
from functools import partial
from typing import Any

from ..errors import check_at_least
from .corpus import EACH, add_corpus_flags, read_options
from .launcher import shared
from .model_flags import (
    DECODING,
    add_model_flags,
    add_timestamps_flag,
    loader_of,
    precision_of,
    sole_model,
    transcribing_model,
)
from .parser import Parser, path_of

_FILE_OR_FOLDER = "a folder, or a file that ends in a format's name; default: standard output"


def add_transcribe(commands: Any) -> Parser:
    parser = _add_job(commands, "transcribe", "turn audio files, folders or a corpus into text", _transcribe)
    parser.flag("format", choices=["txt", "jsonl", "srt", "vtt"], help="default: as --output ends, else txt")
    parser.flag("output", type=path_of, help=_FILE_OR_FOLDER)
    add_timestamps_flag(parser)
    return _with_reading(parser)


def add_classify(commands: Any) -> Parser:
    parser = _add_job(commands, "classify", "give each clip its likeliest labels, with scores", _classify)
    parser.flag("top_k", type=int, default=5, metavar="N", help="labels per clip; default: 5")
    parser.flag("format", choices=["txt", "jsonl"], help="default: as --output ends, else txt")
    parser.flag("output", type=path_of, help=_FILE_OR_FOLDER)
    return _with_reading(parser)


def add_embed(commands: Any) -> Parser:
    parser = _add_job(commands, "embed", "write each clip's speaker vector or features", _embed)
    parser.flag(
        "layer",
        type=int,
        metavar="N",
        help="0 is the first layer's input; default: the speaker vector if the model has one, else its output",
    )
    parser.flag("pool", choices=["mean", "none"], help="none keeps every frame; default: mean")
    parser.flag(
        "output",
        type=path_of,
        default="embeddings",
        metavar="DIR",
        help="gets a .npy file per clip and index.jsonl; default: embeddings",
    )
    return _with_reading(parser)


def _add_job(commands: Any, name: str, summary: str, run: Any) -> Parser:
    parser = commands.add_parser(name, help=summary)
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="an audio or video file, a folder, a corpus, or - for standard input"
    )
    add_model_flags(parser, transcribes=name == "transcribe")
    parser.set_defaults(run=shared(run))
    return parser


def _with_reading(parser: Parser) -> Parser:
    parser.flag("overwrite", action="store_true", help="replace what --output holds, instead of skipping finished work")
    parser.flag("split", help="only this split of a corpus, or several joined with +")
    add_corpus_flags(parser, with_text=False)
    return parser


def _transcribe(options: argparse.Namespace, crew: Any) -> int:
    from ..checkpoints import Checkpoint
    from ..checkpoints.identity import file_digest
    from ..inference.ctc.search.lexicon import locate_model
    from ..inference.jobs.formats import TRANSCRIPTS

    options.timestamps |= (options.format or getattr(options.output, "suffix", "")[1:].lower()) in ("srt", "vtt")
    model = transcribing_model(sole_model(options), options)
    settings = {name: getattr(options, name) for name in (*DECODING, "timestamps")}
    settings |= {"precision": precision_of(model.name, options).identity(), "row_languages": True}
    if Checkpoint(model.name).port().recognition_task == "seq2seq":
        settings["vad_and_fallback"] = True
    elif options.lm is not None:
        path = locate_model(options.lm, Checkpoint(model.name))
        settings["lm"] = f"digest {file_digest(str(path))}" if os.access(path, os.R_OK) else None
    return _run(options, crew, model, settings, _output_of(TRANSCRIPTS, options), "transcribed")


def _classify(options: argparse.Namespace, crew: Any) -> int:
    from ..inference.jobs.crew import Model
    from ..inference.jobs.formats import LABELS

    check_at_least(1, options, "top_k")
    name = sole_model(options)
    model = Model(name, partial(loader_of(name, options).classifier, options.top_k))
    return _run(options, crew, model, {"top_k": options.top_k}, _output_of(LABELS, options), "classified")


def _embed(options: argparse.Namespace, crew: Any) -> int:
    from ..inference.jobs.arrays import open_arrays
    from ..inference.jobs.crew import Model

    name = sole_model(options)
    model = Model(name, partial(loader_of(name, options).embedder, options.layer, options.pool))
    output = partial(open_arrays, folder=options.output, overwrite=options.overwrite)
    return _run(options, crew, model, {"layer": options.layer, "pool": options.pool or "mean"}, output, "embedded")


def _output_of(kind: Any, options: argparse.Namespace) -> Any:
    from ..inference.jobs.output import open_output

    chosen = {"format": options.format, "path": options.output, "overwrite": options.overwrite}
    return partial(open_output, kind=kind, stream=sys.stdout, **chosen)


def _run(options: argparse.Namespace, crew: Any, model: Any, settings: dict[str, Any], output: Any, verb: str) -> int:
    """`settings` are the command's own flags that change a result, apart from rounding."""
    from ..inference.jobs.commands import run_job

    failures = run_job(
        options.inputs,
        model,
        read_options(options),
        {"channel": options.channel, "window_seconds": options.window_seconds} | settings,
        output,
        output=options.output,
        verb=verb,
        split=options.split,
        by_channel=options.channel == EACH,
        crew=crew,
    )
    return int(failures > 0)
