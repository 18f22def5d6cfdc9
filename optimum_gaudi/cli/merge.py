"""`optimum-gaudi merge`."""

import argparse
from typing import Any

from .evaluate import show_scores
from .filter import show_kept
from .parser import Parser

_CONFUSIONS = 5


def add_command(commands: Any) -> Parser:
    parser = commands.add_parser("merge", help="join the shards of a job into its one output")
    parser.add_argument("folder", metavar="DIR", help="the --output that the shards shared")
    parser.flag("output", metavar="PATH", help="as the job itself takes it; default: standard output")
    parser.flag("format", type=str.lower, help="default: the shards' own, else as --output ends")
    parser.flag("overwrite", action="store_true", help="replace earlier results, instead of skipping finished work")
    parser.flag("max_cer", type=float, metavar="X", help="for filter; default: the shards' own")
    parser.flag("json", action="store_true", help="for evaluate and filter, print the figures as one JSON object")
    parser.set_defaults(run=_run)
    return parser


def _run(options: argparse.Namespace) -> int:
    from ..jobs.merge import merge

    result = merge(options.folder, options.output, options.format, options.overwrite, options.max_cer)
    if "split" in result:
        show_scores(result, options.json, _CONFUSIONS)
    elif "kept" in result:
        show_kept(result, options.json)
    return int(bool(result["failed"] or result.get("outdated")))
