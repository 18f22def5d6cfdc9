"""Changing one attribute of transformers' or accelerate's objects for the length of a call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def temporarily(owner: Any, name: str, value: Any) -> Iterator[None]:
    previous, was_own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own or name not in vars(owner):
            setattr(owner, name, previous)
        else:  # It hid a method, which a copy of `owner` must find on its class.
            delattr(owner, name)
