"""The training commands."""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

from ..errors import UsageError, first_line
from ..recipes import recipe_for
from .parser import Parser, add_bridge_flags, overridden

SUMMARIES = {
    "finetune": "fine-tune a checkpoint for speech recognition",
    "finetune-seq2seq": "what finetune does for a Whisper checkpoint",
    "train-classifier": "fine-tune a checkpoint to give each clip a class",
    "pretrain": "pretrain wav2vec2 on audio without transcripts",
}
_TASKS = dict(zip(SUMMARIES, ("ctc", "seq2seq", "classification", "pretraining"), strict=True))


def add_command(commands: Any, name: str) -> Parser:
    parser = commands.add_parser(name, help=SUMMARIES[name], add_help=False)
    parser.set_defaults(run=_run)
    return parser


def expand_json(argv: list[str]) -> list[str]:
    """`finetune FILE.json FLAGS...` with the file's flags written out; later flags win."""
    if len(argv) > 1 and argv[0] in SUMMARIES and argv[1].endswith(".json") and not argv[1].startswith("-"):
        return [argv[0], *overridden(_flags_from_json(Path(argv[1])), argv[2:])]
    return argv


def apply_gaudi_config(argv: list[str]) -> None:
    """Declare the config's autocast lists while the bridge can still read them."""
    parser = Parser(prog="optimum-gaudi finetune", add_help=False)
    parser.flag("gaudi_config_name")
    if name := parser.parse_known_args(argv)[0].gaudi_config_name:
        from ..training.config import GaudiConfig

        GaudiConfig.from_pretrained(name).declare_autocast_bf16_fp32_ops()


def _task_of_the_model(argv: list[str]) -> str:
    """`finetune` takes any model that writes text."""
    from ..checkpoints import Checkpoint

    parser = Parser(prog="optimum-gaudi finetune", add_help=False)
    for name in ("model_name_or_path", "cache_dir", "token", "model_revision"):
        parser.flag(name)
    known = vars(parser.parse_known_args(argv)[0])
    return "ctc" if known["model_name_or_path"] is None else Checkpoint(*known.values()).port().recognition_task


def parse(
    argv: list[str], device: str = "auto", command: str = "finetune", task: str | None = None
) -> tuple[Any, Any, Any]:
    """The model, data and training arguments. Given the model's `task`, its recipe settles what it leaves open."""
    from transformers import HfArgumentParser

    from ..backends import select_backend

    class DataclassParser(HfArgumentParser, Parser):
        pass

    recipe = recipe_for(task or _TASKS[command])
    command = next((each for each in _TASKS if _TASKS[each] == task), command)
    parser = DataclassParser(recipe.arguments, prog=f"optimum-gaudi {command}", description=SUMMARIES[command])
    parser.set_defaults(**recipe.defaults, **dict.fromkeys(recipe.left_open if task else ()))
    if {"--help_all", "--help-all"} & set(argv):
        argv = ["--help"]
        add_bridge_flags(parser)  # Only to list them: they have been applied.
    if device != "auto":
        select_backend(device)
        argv = [*argv, *{"hpu": ["--use_habana"], "cpu": ["--use_cpu"], "cuda": ["--use_habana", "False"]}[device]]

    try:
        model_args, data_args, args, unknown = parser.parse_args_into_dataclasses(
            argv, return_remaining_strings=True, look_for_args_file=False
        )
    except UsageError:
        raise
    except ValueError as error:  # transformers' own checks of the arguments
        raise UsageError(f"{first_line(error)}. See {parser.prog} --help.") from error
    if any(word.partition("=")[0] == "--dtype" for word in unknown):
        raise UsageError(
            "--dtype is for inference, and nothing trains in 8 bits. Train with --bf16 True or False, "
            "then transcribe with --dtype int8, or run optimum-gaudi calibrate for float8."
        )
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return model_args, data_args, args


def _run(options: argparse.Namespace) -> None:
    task = _task_of_the_model(options.rest) if options.command == "finetune" else None
    model_args, data_args, args = parse(options.rest, options.device, options.command, task)
    with contextlib.redirect_stdout(sys.stderr):  # Trainer prints its log.
        metrics = recipe_for(task or _TASKS[options.command])(model_args, data_args, args).run()
    if metrics and args.should_save:
        print(json.dumps(metrics, indent=2))


def _flags_from_json(path: Path) -> list[str]:
    try:
        values = dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot read flags from {path} ({first_line(error)}). Give one JSON object.") from error
    flags = []
    for name, value in values.items():
        if isinstance(value, list):
            flags += [f"--{name}", *map(str, value)] if value else []
        elif value is not None:
            flags.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags
