"""Dataclass fields that are also documented command-line flags."""

from dataclasses import field
from typing import Any


def option(default: Any, help: str, **metadata: Any) -> Any:
    return field(default=default, metadata={"help": help, **metadata})


def switch(help: str) -> Any:
    """A field that is None unless set, and whose flag alone means True."""
    return option(None, help, nargs="?", const=True)
