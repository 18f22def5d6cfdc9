"""A parsed ARPA file's tables, kept under the digest of its content, so that only the first start parses it."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from ...files import cache_folder
from ...log import logger

_FORMAT, _FEWEST_BYTES, _MOST_FILES = 1, 1 << 20, 4
_COLUMNS = ("keys", "probabilities", "weights")


def cache_file_of(path: Path) -> Path | None:
    """None for a file that is quick to parse. The keys are Python's hashes, so the name depends on those too."""
    if path.stat().st_size < _FEWEST_BYTES:
        return None
    digest = hashlib.sha256(f"{_FORMAT} {hash((1, 2, 3))}".encode())
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return cache_folder() / f"ngrams-{digest.hexdigest()[:32]}.safetensors"


def load_tables(file: Path) -> tuple[list[bytes], list[Any]] | None:
    """The words, and each order's columns. None if they have not been kept, or not whole."""
    with suppress(OSError, SafetensorError, KeyError):
        arrays = load_file(file)
        orders = range(len(arrays) // len(_COLUMNS))
        tables = [[arrays[f"{name}{order}"].data for name in _COLUMNS] for order in orders]
        with suppress(OSError):
            file.touch()
        return arrays["words"].tobytes().split(b"\n"), tables
    return None


def save_tables(file: Path, words: Sequence[bytes], tables: Sequence[Any]) -> None:
    """Only those that were used last stay."""
    arrays = {"words": np.frombuffer(b"\n".join(words), np.uint8)}
    for order, table in enumerate(tables):
        arrays |= {f"{name}{order}": np.asarray(column) for name, column in zip(_COLUMNS, table, strict=True)}
    draft = file.with_suffix(f".{os.getpid()}")  # Other ranks may be writing it too.
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(0o600)  # Its words may be private.
        save_file(arrays, draft)
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.chmod(0o600)
        draft.replace(file)
        for old in sorted(file.parent.glob("ngrams-*"), key=os.path.getmtime)[:-_MOST_FILES]:
            old.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        logger.info("The language model will be parsed again next time, as it cannot be kept (%s).", error)
        with suppress(OSError):
            draft.unlink()
