"""`optimum-gaudi filter`."""

import argparse
import json
from typing import Any

from ..inference.options import TEXT
from ..printable import printable
from .corpus import add_corpus_flags
from .launcher import add_spreading_flags, shared
from .model_flags import add_model_flags, keywords_of, sole_model
from .parser import Parser


def add_command(commands: Any) -> Parser:
    parser = commands.add_parser("filter", help="keep the clips whose text a model confirms")
    parser.add_argument("data", metavar="DATA", help="a corpus folder, a manifest or tar shards, by path or URL")
    add_model_flags(parser, TEXT)
    parser.flag(
        "max_cer",
        type=float,
        default=0.15,
        metavar="X",
        help="the share of a text's letters that may differ; default: 0.15",
    )
    parser.flag("output", required=True, metavar="KEPT.jsonl", help="the others go to KEPT.rejected.jsonl")
    parser.flag("normalization", choices=["standard", "english", "none"], help="of both texts, as in evaluate")
    parser.flag("split", help="only this split of a corpus, or several joined with +")
    parser.flag("overwrite", action="store_true", help="replace earlier results, instead of going on with them")
    parser.flag("json", action="store_true", help="print the figures as one JSON object")
    add_corpus_flags(parser, with_text=True)
    add_spreading_flags(parser)
    parser.set_defaults(run=shared(_run))
    return parser


def _run(options: argparse.Namespace, ranks: Any) -> int:
    from ..jobs.filtering import filter_clips

    as_json = (keywords := keywords_of(options)).pop("json")
    result = filter_clips(sole_model(options), ranks=ranks, **keywords)
    if "kept" in result:  # A shard has no figures.
        show_kept(result, as_json)
    return int(bool(result["failed"]))


def show_kept(result: dict[str, Any], as_json: bool) -> None:
    lines = [f"{'--max_cer':>9} {'clips':>10} {'hours':>10} {'of the audio':>13}"]
    for row in result["thresholds"]:
        share, mark = row["hours"] / (result["hours"] or 1), "  written" * (row["max_cer"] == result["max_cer"])
        lines.append(f"{row['max_cer']:>9g} {row['clips']:>10} {row['hours']:>10.3f} {share:>13.1%}{mark}")
    kept, others = result["kept"]["clips"], f"The others are in {printable(result['rejected'])}, with both texts"
    lines.append(f"Kept {kept} of {result['clips'] + len(result['failed'])} clips. {others}.")
    print(json.dumps(result) if as_json else "\n".join(lines))
