"""`optimum-gaudi calibrate`."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..execution.precisions import FP8_TARGETS
from ..printable import printable
from .corpus import DATA_HELP, add_corpus_flags, read_options
from .parser import Parser


def add_command(commands: Any) -> Parser:
    parser = commands.add_parser("calibrate", help="measure a model on some speech, for --dtype float8")
    parser.add_argument("data", metavar="DATA", help=f"{DATA_HELP}; transcripts are optional")
    parser.flag("model", required=True, help="a checkpoint folder, or a name on the Hub")
    parser.flag("output", required=True, type=Path, metavar="DIR", help="a new folder for the calibrated checkpoint")
    parser.flag("split", help="a split, several joined with +, or all; default: train, else validation, else all")
    parser.flag("clips", type=int, default=64, metavar="N", help="to measure on, evenly spread; default: %(default)s")
    parser.flag("fp8_target", choices=FP8_TARGETS, help="whose figures to report; default: the card, else gaudi2")
    parser.flag("language", help="the adapter of an MMS checkpoint, or for Whisper the language")
    parser.flag("json", action="store_true", help="print the report as one JSON object")
    add_corpus_flags(parser, with_text=True)
    parser.set_defaults(run=_run)
    return parser


def _run(options: argparse.Namespace) -> None:
    from ..tools.calibrate import calibrate

    passed_on = {name: getattr(options, name) for name in ("split", "clips", "device", "fp8_target", "language")}
    reading = replace(read_options(options), needs=None)
    report = calibrate(options.data, reading, options.model, options.output.expanduser(), **passed_on)
    print(json.dumps(report) if options.json else "\n".join(map(printable, _as_text(report))))


def _as_text(report: dict[str, Any]) -> list[str]:
    width = max(len(layer["name"]) for layer in report["layers"])
    lines = [f"{'Layer':<{width}} {'Work':>6} {'Error':>7} {'Harm':>8}  Runs in"]
    row = "{name:<{0}} {share:6.1%} {error:7.1%} {harm:8.3%}  {dtype}"
    lines += [row.format(width, **layer) for layer in report["layers"]]
    lines += ["", "On {fp8_target}, {fp8_share:.0%} of the arithmetic is in FP8.".format(**report)]
    if report["wer"] is None:
        lines.append("The clips have no transcripts, so there is no WER.")
    else:
        lines.append(
            "WER on {clips} clips of {split}: {wer:.2%} in float8, and {unquantized_wer:.2%} unquantised.".format(
                **report
            )
        )
    if report["changed_words"] is not None:
        lines.append("FP8 changes {changed_words:.2%} of the unquantised model's words.".format(**report))
    return [*lines, "Use it with --model {output} --dtype float8".format(**report)]
