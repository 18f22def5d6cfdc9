"""What a checkpoint is by its content, wherever it lies and whatever it is called."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

Locate = Callable[[str], str | None]
"""The path on this machine of one of a checkpoint's files, if it has that file."""

_WEIGHTS = ("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors")
_SETTINGS = ("config", "generation_config", "preprocessor_config", "processor_config", "tokenizer_config", "vocab")


def file_digest(path: str) -> str:
    real = Path(os.path.realpath(path)).as_posix() if os.path.islink(path) else ""
    if re.fullmatch(r".*/blobs/[0-9a-f]{64}", real):
        return real[-64:-32]  # The Hub's cache names large files by this very digest.
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 16):
            digest.update(chunk)
    return digest.hexdigest()[:32]


def weight_files(locate: Locate) -> list[str]:
    """Those that loading would choose."""
    for name in _WEIGHTS:
        if path := locate(name):
            return [path]
        if index := locate(f"{name}.index.json"):
            shards = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
            return list(filter(None, map(locate, shards)))
    return []


def setting_files(locate: Locate, language: str | None) -> list[str]:
    """All else that changes a transcript."""
    names = [f"{name}.json" for name in (*_SETTINGS, "tokenizer", "adapter_config")]
    return list(filter(None, map(locate, names + ([f"adapter.{language}.safetensors"] if language else []))))


def digest_of_all(digests: list[str]) -> str:
    return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]
