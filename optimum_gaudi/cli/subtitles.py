"""`optimum-gaudi subtitles`."""

import argparse
from typing import Any

from ..inference.options import TEXT, CueOptions
from .model_flags import add_flags, keywords_of
from .parser import Parser, path_of


def add_command(commands: Any) -> Parser:
    parser = commands.add_parser("subtitles", help="make subtitles of saved results, without a model")
    parser.add_argument("results", type=path_of, metavar="RESULTS.jsonl", help="what transcribe or align wrote")
    parser.flag("output", type=path_of, required=True, metavar="DIR", help="gets a file for each line")
    parser.flag("format", type=str.lower, choices=["srt", "vtt"], default="srt", help="default: srt")
    add_flags(parser, TEXT, CueOptions)
    parser.flag("speakers", metavar="RTTM", help="a diariser's RTTM file, or a folder of them")
    parser.flag("overwrite", action="store_true", help="replace files that exist")
    parser.set_defaults(run=_run)
    return parser


def _run(options: argparse.Namespace) -> int:
    from ..jobs.subtitles import write_subtitles

    limits = CueOptions().updated(keywords_of(options))
    failures = write_subtitles(
        options.results, options.output, options.format, limits, options.speakers, options.overwrite
    )
    return int(failures > 0)
