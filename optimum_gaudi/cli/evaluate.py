"""`optimum-gaudi evaluate`."""

import argparse
import json
import math
from typing import Any

from ..inference.options import TEXT
from ..printable import printable
from .corpus import STREAMS_HELP, add_corpus_flags
from .launcher import add_spreading_flags, shared
from .model_flags import add_model_flags, keywords_of
from .parser import Parser

_SPEED = "{audio_seconds:.1f} s of audio at {rtfx:.1f} times real time; {shapes} shapes, {padding:.1%} padding"


def add_command(commands: Any) -> Parser:
    parser = commands.add_parser("evaluate", help="error rates on a corpus, or a classifier's accuracy")
    parser.add_argument("data", metavar="DATA", help=STREAMS_HELP)
    add_model_flags(parser, TEXT, "; repeat it to compare models")
    parser.flag("split", help="a split, several joined with +, or all; default: test, else validation, else all")
    add_corpus_flags(parser, with_text=True)
    parser.flag("label_column_name", metavar="NAME", help="for a classifier; default: label, class or category")
    parser.flag(
        "normalization",
        choices=["standard", "english", "none"],
        help="english is Whisper's, as in published figures; none counts case and punctuation",
    )
    parser.flag(
        "worst", type=int, default=5, metavar="N", help="show the N clips with most errors, or confusions; default: 5"
    )
    parser.flag("output", metavar="FILE", help="write each clip's result to this .csv or .jsonl file")
    parser.flag("overwrite", action="store_true", help="replace that file, instead of going on with it")
    parser.flag(
        "tune_lm", action="store_true", help="find the best --lm_weight and --word_bonus, on the validation split"
    )
    parser.flag("json", action="store_true", help="print the result as one JSON object")
    add_spreading_flags(parser)
    parser.set_defaults(run=shared(_evaluate))
    return parser


def _evaluate(options: argparse.Namespace, ranks: Any) -> int:
    from ..jobs.evaluation import evaluate

    as_json = (keywords := keywords_of(options)).pop("json")
    result = evaluate(options.model, ranks=ranks, **keywords)
    if "split" in result:  # A shard has no scores.
        show_scores(result, as_json, options.worst)
    return int(bool(result["failed"]))


def show_scores(result: dict[str, Any], as_json: bool, worst: int) -> None:
    if "accuracy" in result:
        lines = _accuracy(result, worst)
    else:
        lines = _side_by_side(result) if "models" in result else _as_text(result)
    print(json.dumps(result) if as_json else "\n".join(map(printable, lines)))


def _speed(result: dict[str, Any]) -> str:
    if result["rtfx"] is None:
        return "{audio_seconds:.1f} s of audio, all of which an earlier run had done".format(**result)
    return _SPEED.format(**result)


def _accuracy(result: dict[str, Any], worst: int) -> list[str]:
    lines = [
        "Accuracy {accuracy:.2%} on {clips} clips of the split {split}".format(**result),
        _speed(result),
        *_failures(result),
    ]
    confusions = ["  {reference} taken for {label}: {clips}".format(**each) for each in result["confusions"][:worst]]
    return lines + (["", "Most frequent confusions, in clips", *confusions] if confusions else [])


def _side_by_side(result: dict[str, Any]) -> list[str]:
    width = max(len(each["model"]) for each in result["models"])
    lines = [f"{'Model':<{width}} {'WER':>8} {'CER':>8} {'Speed':>9}"]
    for each in result["models"]:
        speed = "" if each["rtfx"] is None else f" {each['rtfx']:8.1f}x"
        lines.append("{model:<{0}} {wer:8.2%} {cer:8.2%}".format(width, **each) + speed)
    lines += ["", f"Differences in points, with {result['confidence']:.0%} intervals from resampling the clips"]
    for each in result["differences"]:
        lines.append(f"{each['model']} minus {each['against']}")
        for name in ("wer", "cer"):
            low, high = each[f"{name}_interval"] or (-math.inf, math.inf)
            verdict = "which may be chance" if low <= 0 <= high else "fewer errors" if high < 0 else "more errors"
            lines.append(f"  {name.upper()} {100 * each[name]:+.2f} ({100 * low:+.2f} to {100 * high:+.2f}), {verdict}")
    lines += [
        "",
        "{clips} clips of the split {split}, {words} words. Text normalization {normalization}".format(
            **result["models"][0]
        ),
    ]
    return lines + _failures(result)


def _failures(result: dict[str, Any]) -> list[str]:
    count = len(result["failed"])
    return [f"{count} more clips could not be scored, and are in none of these figures"] if count else []


def _as_text(result: dict[str, Any]) -> list[str]:
    lines = [
        "WER {wer:.2%}, CER {cer:.2%} on {clips} clips of the split {split}",
        "{substitutions} substitutions, {deletions} deletions and {insertions} insertions in {words} words",
        _speed(result),
        "Text normalization {normalization}",
        *(
            ["The best weights for these clips: --lm_weight {lm_weight:g} --word_bonus {word_bonus:g}"]
            * ("trials" in result)
        ),
    ]
    lines = [line.format(**result) for line in lines] + _failures(result)
    for row in result["worst"]:
        errors = row["substitutions"] + row["deletions"] + row["insertions"]
        lines += ["", f"{row['id']}: {errors} errors in {row['words']} words"]
        lines += [f"  {line}" for line in row["alignment"].split("\n")[:12]]
    return lines
