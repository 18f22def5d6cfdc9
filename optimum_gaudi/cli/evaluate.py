"""`optimum-gaudi evaluate`."""

import argparse
import json
import math
from functools import partial
from typing import Any

from ..errors import UsageError, check_at_least
from ..printable import printable
from .corpus import DATA_HELP, add_corpus_flags, read_options
from .launcher import shared
from .model_flags import add_model_flags, loader_of, precision_of, refuse_flags, transcribing_model
from .parser import Parser, path_of

_SPEED = "{audio_seconds:.1f} s of audio at {rtfx:.1f} times real time; {shapes} shapes, {padding:.1%} padding"


def add_command(commands: Any) -> Parser:
    parser = commands.add_parser("evaluate", help="error rates on a corpus, or a classifier's accuracy")
    parser.add_argument("data", metavar="DATA", help=DATA_HELP)
    add_model_flags(parser, "; repeat it to compare models")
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
    parser.flag("output", type=path_of, metavar="FILE", help="write each clip's result to this .csv or .jsonl file")
    parser.flag("overwrite", action="store_true", help="replace that file")
    parser.flag(
        "tune_lm", action="store_true", help="find the best --lm_weight and --word_bonus, on the validation split"
    )
    parser.flag("json", action="store_true", help="print the result as one JSON object")
    parser.set_defaults(run=shared(_evaluate))
    return parser


def _evaluate(options: argparse.Namespace, crew: Any) -> int:
    from ..inference.jobs.accuracy import evaluate_classifier, is_classifier
    from ..inference.jobs.crew import Model
    from ..inference.jobs.evaluation import evaluate

    check_at_least(0, options, "worst")
    if options.tune_lm and (options.lm is None or len(options.model) > 1):
        raise UsageError("--tune_lm chooses the weights of a language model. Give --lm, and one --model.")
    passed_on = {name: getattr(options, name) for name in ("split", "output", "overwrite")} | {"crew": crew}
    if is_classifier(options.model, len(options.model)):
        refuse_flags(options, "a classifier", "normalization", "text_column_name")
        model = Model(name := options.model[0], partial(loader_of(name, options).classifier, 1))
        result = evaluate_classifier(options.data, model, read_options(options), **passed_on)
        lines = _accuracy(result, options.worst)
    else:
        refuse_flags(options, "a model that transcribes", "label_column_name")
        for name in options.model[1:]:  # Or a slip would show only after the others have run.
            if (file := precision_of(name, options).config.file) is not None:
                raise UsageError(
                    f"QUANT_CONFIG keeps one model's measurements, in {file}. Give one --model, or unset it."
                )
        passed_on |= {
            "normalization": options.normalization or "standard",
            "worst": options.worst,
            "tunes": options.tune_lm,
        }
        models = [transcribing_model(name, options) for name in options.model]
        result = evaluate(options.data, models, read_options(options), **passed_on)
        lines = _side_by_side(result) if "models" in result else _as_text(result)
    print(json.dumps(result) if options.json else "\n".join(map(printable, lines)))
    return int(bool(result["failed"]))


def _accuracy(result: dict[str, Any], worst: int) -> list[str]:
    lines = [
        "Accuracy {accuracy:.2%} on {clips} clips of the split {split}".format(**result),
        _SPEED.format(**result),
        *_failures(result),
    ]
    confusions = ["  {reference} taken for {label}: {clips}".format(**each) for each in result["confusions"][:worst]]
    return lines + (["", "Most frequent confusions, in clips", *confusions] if confusions else [])


def _side_by_side(result: dict[str, Any]) -> list[str]:
    width = max(len(each["model"]) for each in result["models"])
    lines = [f"{'Model':<{width}} {'WER':>8} {'CER':>8} {'Speed':>9}"]
    lines += ["{model:<{0}} {wer:8.2%} {cer:8.2%} {rtfx:8.1f}x".format(width, **each) for each in result["models"]]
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
        _SPEED,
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
