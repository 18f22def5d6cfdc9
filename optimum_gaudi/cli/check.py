"""`optimum-gaudi check`."""

import argparse
import json
from collections import defaultdict
from typing import Any

from ..errors import some_of
from ..printable import printable
from .corpus import STREAMS_HELP, add_corpus_flags
from .launcher import add_store_flag
from .parser import Parser

_EXAMPLES = 5


def add_command(commands: Any) -> Parser:
    parser = commands.add_parser("check", help="what is wrong with a corpus, and how it would be batched")
    parser.add_argument("data", metavar="DATA", help=STREAMS_HELP)
    parser.flag("model", help="also check the text against this checkpoint's vocabulary and frame rate")
    parser.flag(
        "command",
        dest="command_to_check",
        choices=["finetune", "train-classifier", "pretrain"],
        help="what the corpus is for; default: finetune, or train-classifier if it has classes and no text",
    )
    parser.flag("split", help="a split, several joined with +, or all; default: all, with the buckets of train")
    parser.flag("label_column_name", metavar="NAME", help="default: label, class or category, else the folder")
    add_corpus_flags(parser, with_text=True)
    parser.flag("per_device_train_batch_size", type=int, default=8, metavar="N", help="as for finetune; default: 8")
    parser.flag("batch_seconds", type=float, metavar="S", help="as for finetune")
    parser.flag("max_graphs", type=int, default=8, metavar="N", help="as for finetune; default: 8")
    parser.flag("min_duration_in_seconds", type=float, metavar="S", help="as for finetune; default: 0")
    parser.flag("max_duration_in_seconds", type=float, metavar="S", help="as for finetune; default: 40, for Whisper 30")
    parser.flag("max_length_seconds", type=float, metavar="S", help="as for train-classifier; default: 20")
    parser.flag("json", action="store_true", help="print one JSON object, which lists every problem")
    add_store_flag(parser)
    parser.set_defaults(run=_run)
    return parser


def _run(options: argparse.Namespace) -> int:
    from ..tools.check import check

    report = check(options)
    lines = [] if options.json else [*_reading(report), "", *_problems(report), "", *_statistics(report)]
    print(json.dumps(report) if options.json else "\n".join(map(printable, lines)))
    return int(bool(report["problems"]))


def _reading(report: dict[str, Any]) -> list[str]:
    from ..data.corpora.corpus import Omission, summaries

    layouts = " and ".join(f"{name} ({evidence})" for name, evidence in report["layouts"].items())
    passed_over = [f"Passed over: {line}." for line in summaries([Omission(**row) for row in report["passed_over"]])]
    return [f"Read for {report['command']}, in the layout {layouts}.", *(passed_over or ["Nothing is passed over."])]


def _problems(report: dict[str, Any]) -> list[str]:
    groups = defaultdict(list)
    for row in report["problems"]:
        groups[row["problem"]].append(row)
    lines = []
    for problem, rows in groups.items():
        lines.append(f"{len(rows)} of {report['clips']} clips {problem}:")
        lines += [f"  {row['id']}  {row['detail']}".rstrip() for row in rows[:_EXAMPLES]]
        if len(rows) > _EXAMPLES:
            lines.append(f"  and {len(rows) - _EXAMPLES} more, which --json lists")
    return lines or [f"No problems in {report['clips']} clips."]


def _statistics(report: dict[str, Any]) -> list[str]:
    lines = [f"{name}: {split['clips']} clips, {split['hours']:.3f} hours" for name, split in report["splits"].items()]
    if report["classes"]:
        lines.append(f"Classes: {some_of([f'{name} {count}' for name, count in report['classes'].items()], 12)}")
    bins = report["histogram"]
    used, most = [index for index, each in enumerate(bins) if each["clips"]], max(each["clips"] for each in bins)
    lines += ["", "Durations"]
    for index in range(used[0], used[-1] + 1):
        span = f"{bins[index]['from']}-{bins[index + 1]['from'] if index + 1 < len(bins) else ''} s"
        lines.append(f"{span:>10} {bins[index]['clips']:>8} {'#' * -(-40 * bins[index]['clips'] // most)}".rstrip())
    lines += ["", f"Training buckets: {report['padding']:.1%} padding"]
    lines += [f"{each['rows']:>6} x {each['seconds']:5.1f} s {each['clips']:>8} clips" for each in report["buckets"]]
    if outside := report["outside_duration_limits"]:
        lines.append(f"{outside} clips are outside --min_duration_in_seconds and --max_duration_in_seconds.")
    return lines
