"""`optimum-gaudi align`."""

import argparse
import sys
from functools import partial
from typing import Any

from .corpus import add_corpus_flags, read_options
from .launcher import shared
from .model_flags import add_model_flags, precision_of, running, sole_model
from .parser import Parser, path_of


def add_command(commands: Any) -> Parser:
    parser = commands.add_parser("align", help="find when each word of a known transcript is said")
    parser.add_argument(
        "inputs", nargs="+", metavar="DATA", help="a corpus, or a recording with a .txt of its name beside it"
    )
    add_model_flags(parser, decodes=False)
    parser.flag("language", help="the adapter of an MMS checkpoint")
    formats = ["jsonl", "srt", "vtt", "textgrid", "ctm"]
    parser.flag("format", type=str.lower, choices=formats, help="default: as --output ends, else jsonl")
    parser.flag(
        "output", type=path_of, help="a folder, or a file that ends in a format's name; default: standard output"
    )
    parser.flag("cut", type=path_of, metavar="DIR", help="also write sentence-sized clips, as a corpus for finetune")
    parser.flag("overwrite", action="store_true", help="replace what --output and --cut hold")
    parser.flag("split", help="only this split of a corpus, or several joined with +")
    add_corpus_flags(parser, with_text=True)
    parser.set_defaults(run=shared(_align))
    return parser


def _align(options: argparse.Namespace, crew: Any) -> int:
    from ..inference.alignment.aligner import aligning
    from ..inference.alignment.cutting import open_cuts
    from ..inference.alignment.formats import ALIGNMENTS
    from ..inference.jobs.commands import run_job
    from ..inference.jobs.crew import Model
    from ..inference.jobs.output import open_output

    name, own = sole_model(options), {each: getattr(options, each) for each in ("language", "window_seconds")}
    model = Model(name, partial(aligning, name, fp8_target=options.fp8_target, **own, **running(options)))
    settings = own | {"channel": options.channel, "precision": precision_of(name, options).identity()}
    chosen = {"format": options.format, "path": options.output, "overwrite": options.overwrite}
    output: Any = partial(open_output, kind=ALIGNMENTS, stream=sys.stdout, **chosen)
    if options.cut is not None:
        output = partial(open_cuts, beside=output, folder=options.cut, overwrite=options.overwrite)
    settings |= {"task": "align", "row_languages": True}
    passed_on = {"output": options.output, "split": options.split, "crew": crew}
    return int(run_job(options.inputs, model, read_options(options), settings, output, verb="aligned", **passed_on) > 0)
