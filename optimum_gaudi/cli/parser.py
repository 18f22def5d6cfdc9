"""What all commands share: one-line errors, both spellings of a flag, and the bridge's load-time settings."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..bridge_environment import export, variables_for
from ..errors import UsageError


class StoreOnce(argparse.Action):
    """argparse lets the last of two values win, which drops the first in silence."""

    _given: tuple[Any, Any] = (None, None)

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if self._given[0] is namespace and self._given[1] != values:
            remedy = "Put all its values after one" if self.nargs in ("+", "*") else "It takes one, so give one"
            raise UsageError(f"{self.option_strings[0]} is given twice, with different values. {remedy}.")
        self._given = namespace, values
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)
        self.register("action", None, StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def flag(self, name: str, **options: Any) -> None:
        """Add `--some_name`, which may also be written `--some-name`."""
        self.add_argument(*dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]), **options)


def overridden(defaults: Sequence[str], given: Sequence[str]) -> list[str]:
    """The words of `given`, after those flags of `defaults` that it does not name."""

    def name_of(word: str) -> str:
        return word.partition("=")[0].replace("-", "_")

    named, words, is_kept = {name_of(word) for word in given if word.startswith("--")}, [], True
    for word in defaults:
        is_kept = name_of(word) not in named if word.startswith("--") else is_kept
        words += [word] * is_kept
    return [*words, *given]


def path_of(text: str) -> Path:
    return Path(text).expanduser()


def add_bridge_flags(parser: Parser) -> None:
    parser.flag("device", choices=["auto", "hpu", "cuda", "cpu"], default="auto", help="default: the best one present")
    parser.flag("hpu_mode", choices=["lazy", "eager"], help="lazy replays HPU graphs; eager uses torch.compile")
    parser.flag("recipe_cache_dir", type=Path, metavar="DIR", help="keep the card's compiled recipes between runs")


def apply_bridge_flags(options: argparse.Namespace) -> None:
    """Export the variables that the bridge reads once, when it loads. In eager mode `import torch` loads it."""
    export(variables_for(options.hpu_mode, options.recipe_cache_dir))
