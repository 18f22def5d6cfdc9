"""The flags that say how a model runs and decodes. They are made of the options' dataclasses."""

import argparse
from collections.abc import Collection
from typing import Any

from ..errors import UsageError
from ..inference.options import DecodingOptions, Options, RunOptions
from .parser import Parser

_NO_KEYWORDS = ("command", "run", "rest", "is_the_process", "hpu_mode", "recipe_cache_dir", "model")


def add_model_flags(parser: Parser, kinds: Collection[str], more: str = "") -> None:
    """Those that any of these kinds of pipeline takes. A flag that is not given sets nothing."""
    parser.flag("model", action="append", required=True, help=f"a checkpoint folder, or a name on the Hub{more}")
    add_flags(parser, kinds, RunOptions, DecodingOptions)


def add_flags(parser: Parser, kinds: Collection[str], *classes: type[Options]) -> None:
    for options in classes:
        for name, option in options.declared().items():
            if (
                option.help and name != "device" and not set(kinds).isdisjoint(option.kinds)
            ):  # Every command has --device.
                switch = {"action": "store_true"} if isinstance(getattr(options, name), bool) else {}
                parser.flag(
                    options.flag_of(name), help=option.help, default=argparse.SUPPRESS, **switch, **option.argument
                )


def keywords_of(options: argparse.Namespace) -> dict[str, Any]:
    """The flags, as the command's function takes them."""
    return {name: value for name, value in vars(options).items() if name not in _NO_KEYWORDS}


def sole_model(options: argparse.Namespace) -> str:
    if len(set(options.model)) > 1:
        raise UsageError(f"--model is given twice, with different values. {options.command} takes one, so give one.")
    return options.model[0]
