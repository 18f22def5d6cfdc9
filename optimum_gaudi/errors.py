"""The error for mistakes that the user can correct."""

from collections.abc import Collection
from importlib import import_module
from itertools import islice
from typing import Any

from .printable import printable


class UsageError(ValueError):
    """Bad input or contradictory options. The message is one line: the cause, then the remedy."""

    def __init__(self, message: str = "") -> None:
        if "Traceback (most recent call last)" in (message := str(message)):  # As a loader's worker hands it on.
            message = message.strip().splitlines()[-1].partition("Error: ")[2]
        super().__init__(printable(message))


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """An optional dependency, or an error that says how to get it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs the package {module.partition('.')[0]} ({first_line(error)}). "
            f"Install it, or this package's extra: pip install '.[{extra}]' in its folder."
        ) from error


def first_line(error: BaseException) -> str:
    """The gist of another library's error, for quoting inside a one-line message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


def some_of(items: Collection[object], limit: int = 5) -> str:
    """`items` as a list that fits in one line: "a, b, c and 12 more"."""
    shown = ", ".join(str(item) for item in islice(items, limit))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def check_at_least(least: int, flags: Any, *names: str) -> None:
    """Each of the attributes `names` of `flags` that is set."""
    for name in names:
        if (value := getattr(flags, name)) is not None and value < least:
            raise UsageError(f"--{name} is {value}. Set it to {least} or more.")


def check_probabilities(flags: Any, *names: str) -> None:
    for name in names:
        if not 0 <= (getattr(flags, name) or 0) <= 1:
            raise UsageError(f"--{name} is {getattr(flags, name)}. Give a probability from 0 to 1.")
