"""`optimum-gaudi benchmark`."""

import argparse
import json
from pathlib import Path
from typing import Any

from .corpus import DATA_HELP, add_corpus_flags, read_options
from .parser import Parser


def add_command(commands: Any) -> Parser:
    parser = commands.add_parser("benchmark", help="this package beside its peers, on this machine")
    parser.add_argument(
        "data", nargs="?", metavar="DATA", help=f"{DATA_HELP}; default: the checkout's synthetic demo corpus"
    )
    parser.flag(
        "model", default="facebook/wav2vec2-base-960h", help="CTC, Whisper or a transducer; default: %(default)s"
    )
    parser.flag("language", help="Whisper: that of the corpus; default: each contender detects it")
    parser.flag("minutes", type=float, default=10, help="of the clips joined into one recording; default: 10")
    parser.flag("only", choices=["transcription", "training", "feeding"], help="feeding: the host's pace, with no peer")
    parser.flag("hours", type=float, default=3, help="feeding: repeat the clips to this length; default: 3")
    parser.flag("speed", type=float, help="feeding: the device's audio seconds per second; default: 70%% of the host's")
    parser.flag("workers", type=int, metavar="N", help="ours; default: one per core")
    parser.flag("contenders", nargs="+", default=[], metavar="TEXT", help="only those with one of these in their name")
    parser.flag(
        "clips", type=int, default=25, metavar="N", help="to transcribe, evenly spread over the lengths; default: 25"
    )
    parser.flag("steps", type=int, default=8, metavar="N", help="to train in each round; default: 8")
    parser.flag(
        "batch_size", type=int, default=4, metavar="N", help="in training, and where clips are padded; default: 4"
    )
    parser.flag("rounds", type=int, default=3, metavar="N", help="timed passes after the warm-up; default: 3")
    parser.flag(
        "json", nargs="?", const=Path("-"), type=Path, metavar="FILE", help="save the report; with no FILE, print it"
    )
    add_corpus_flags(parser, with_text=True)
    parser.set_defaults(run=_run)
    return parser


def _run(options: argparse.Namespace) -> None:
    from ..errors import UsageError
    from ..files import check_writable_folder
    from ..tools.benchmark import BenchmarkOptions, benchmark

    demo, to_file = Path(__file__).parents[2] / "examples/demo/corpus", options.json not in (None, Path("-"))
    if options.data is None and not demo.is_dir():
        raise UsageError("The demo corpus comes only with the source. Name a corpus: optimum-gaudi benchmark DATA.")
    if to_file:
        check_writable_folder(options.json.parent, "--json")
        if options.json.exists():
            raise UsageError(f"{options.json} already exists. Choose another file for --json.")
    sizes = BenchmarkOptions(
        options.model,
        options.device,
        options.clips,
        options.steps,
        options.batch_size,
        options.rounds,
        options.language,
        options.minutes,
        options.workers,
        options.hours,
        options.speed,
    )
    report = benchmark(options.data or str(demo), read_options(options), sizes, options.only, options.contenders)
    print(json.dumps(report) if options.json == Path("-") else _as_text(report))
    if to_file:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


def _as_text(report: dict[str, Any]) -> str:
    machine = report["machine"]
    title = f"{machine['device']}; {', '.join(f'{name} {number}' for name, number in report['versions'].items())}"
    if "feeding" in report:
        return "\n".join([title, *_feeding_lines(report["feeding"])])
    peaks = report["matmul_gflops"]
    emulated = "" if machine["native_bf16"] else " (emulated)"
    int8 = f", {peaks['int8']:.0f} in int8" if "int8" in peaks else ""
    lines = [
        title,
        f"Matmul peak: {peaks['bf16']:.0f} GFLOP/s in bf16{emulated}, {peaks['fp32']:.0f} in fp32{int8}",
    ]
    for phase in filter(report.__contains__, ("transcription", "recording", "training")):
        table = report[phase]
        precision = f" in {'bf16' if machine['native_bf16'] else 'fp32'}" if phase == "training" else ""
        size = f"{table['clips']} clips, {table['audio_seconds']:.0f} s of audio"
        lines += ["", f"{phase.capitalize()}{precision}: {size}"]
        lines.append(f"{'':<32}{'audio s/s':>10}{'range':>18}{'WER':>8}{'of peak':>9}{'memory':>10}{'warm-up':>9}")
        for row in table["contenders"]:
            spread, wer = (
                f"{min(row['rounds']):.1f}-{max(row['rounds']):.1f}",
                "" if row["wer"] is None else f"{row['wer']:.1%}",
            )
            share = "" if row["share_of_matmul_peak"] is None else f"{row['share_of_matmul_peak']:.0%}"
            lines.append(
                f"{row['name']:<32}{row['audio_seconds_per_second']:>10.2f}{spread:>18}{wer:>8}"
                f"{share:>9}{row['peak_memory_mb']:>7.0f} MB{row['warm_up_seconds']:>7.0f} s"
                f"  {row['remark']}".rstrip()
            )
    return "\n".join(lines + [f"Without {name}: {why}." for name, why in report["absent"].items()])


def _feeding_lines(table: dict[str, Any]) -> list[str]:
    lines = [
        f"Feeding a stand-in device from {table['workers']} workers. Rates are audio seconds per second.",
        "",
        f"{'':<26}{'hours':>6}{'rate':>7}{'of decoding':>13}{'device thread':>15}{'at the speed':>14}{'idle':>7}"
        f"  cores for {table['card_speed']:.0f}",
    ]
    for row in table["runs"]:
        lines.append(
            f"{row['name']:<26}{row['audio_seconds'] / 3600:>6.1f}{row['rate']:>7.0f}{row['share_of_decoding']:>13.2f}"
            f"{row['device_thread_rate']:>15.0f}{row['paced_speed']:>14.0f}{row['idle_share']:>7.1%}{row['cores']:>7.1f}"
        )
    stages = ", ".join(f"{stage} {rate:.0f}" for stage, rate in table["stages"].items())
    return [*lines, "", f"Each stage alone, per CPU second: {stages}."]
