"""The `optimum-gaudi` command. Parsing and printing only; torch is imported once the flags are applied."""

import gc
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from ..errors import UsageError
from ..version import __version__
from . import benchmark, calibrate, check, doctor, evaluate, filter, finetune, jobs, merge, serve, subtitles
from .parser import Parser, add_bridge_flags, apply_bridge_flags
from .training_help import main_flags


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. A user's mistake is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A narrow locale, or a file name in no encoding, must not stop a job.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(list(sys.argv[1:] if argv is None else argv), is_the_process=argv is None)
    except UsageError as error:
        print(f"optimum-gaudi: error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit fails again.
        return 141
    except KeyboardInterrupt:
        return 130


def _run(argv: list[str], is_the_process: bool) -> int:
    """A program that passes arguments may be one rank of a job of its own, which a command must not join."""
    parser = Parser(prog="optimum-gaudi", description="Fine-tune and run speech models on Intel Gaudi, CUDA or a CPU.")
    parser.add_argument("--version", action="version", version=f"optimum-gaudi {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name in finetune.SUMMARIES:
        add_bridge_flags(finetune.add_command(commands, name))
    for add_command in (
        jobs.add_transcribe,
        evaluate.add_command,
        filter.add_command,
        serve.add_command,
        jobs.add_align,
        subtitles.add_command,
        jobs.add_classify,
        jobs.add_embed,
        merge.add_command,
        calibrate.add_command,
        check.add_command,
        doctor.add_command,
        benchmark.add_command,
    ):
        add_bridge_flags(add_command(commands))

    options, rest = parser.parse_known_args(finetune.expand_json(argv))
    if (
        rest and options.command not in finetune.SUMMARIES
    ):  # Their flags are dataclass fields, parsed once torch may load.
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if {"-h", "--help"} & set(rest):
        print(main_flags(options.command, finetune.SUMMARIES[options.command]))
        return 0
    options.rest, options.is_the_process = rest, is_the_process
    apply_bridge_flags(options)
    with _without_collecting():
        if options.command in finetune.SUMMARIES:
            finetune.apply_gaudi_config(rest)
        _quieten_libraries()
        import_module("..checkpoints", __name__)  # And with it torch and the models, which every command needs.
    return options.run(options) or 0


@contextmanager
def _without_collecting() -> Iterator[None]:
    """What the libraries' imports create lives to the end, and the collector would spend seconds on it, also at exit.

    A program that has imported torch may hold tensors, which must stay collectable.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _quieten_libraries() -> None:
    """The commands report loading in their own words. TRANSFORMERS_VERBOSITY brings the library's back."""
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        from transformers.utils import logging

        logging.set_verbosity_error()
        if not sys.stderr.isatty():
            logging.disable_progress_bar()
            os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
