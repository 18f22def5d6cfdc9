"""What all commands share: one-line errors, both spellings of a flag, and the bridge's load-time settings."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from ..bridge_environment import export, variables_for
from ..errors import UsageError


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def flag(self, name: str, **options: Any) -> None:
        """Add `--some_name`, which may also be written `--some-name`."""
        self.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **options)


def path_of(text: str) -> Path:
    return Path(text).expanduser()


def add_bridge_flags(parser: Parser) -> None:
    parser.flag("device", choices=["auto", "hpu", "cuda", "cpu"], default="auto", help="default: the best one present")
    parser.flag("hpu_mode", choices=["lazy", "eager"], help="lazy replays HPU graphs; eager uses torch.compile")
    parser.flag("recipe_cache_dir", type=Path, metavar="DIR", help="keep the card's compiled recipes between runs")


def apply_bridge_flags(options: argparse.Namespace) -> None:
    """Export the variables that the bridge reads once, when it loads. In eager mode `import torch` loads it."""
    export(variables_for(options.hpu_mode, options.recipe_cache_dir))
