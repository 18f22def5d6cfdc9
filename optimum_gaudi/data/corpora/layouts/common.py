"""What the readers share: their options, split names, and finding a manifest's audio on this machine."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ....errors import UsageError
from ....stores import checked, is_url
from ...utterance import Utterance

ROLES = {"train": "train(ing)?", "test": "test(ing)?", "validation": "val(id(ation)?)?|dev(el(opment)?)?|eval"}
_ROLE_NAMES = {role: re.compile(rf"({name})([-_.].*|\d*)", re.IGNORECASE) for role, name in ROLES.items()}
SPLIT_NAME = re.compile("|".join(name.pattern for name in _ROLE_NAMES.values()), re.IGNORECASE)
_FLAGS = {f"{kind}_column_name": f"{kind}_column" for kind in ("audio", "text", "label")}
_FLAGS |= {name: name for name in ("audio_root", "channel", "layout", "encoding")} | {
    "dataset_config_name": "hub_config"
}


def role_of(split: str | None) -> str | None:
    """Of "dev-clean", "validation"."""
    return next((role for role, name in _ROLE_NAMES.items() if name.fullmatch(split or "")), None)


class Omission(NamedTuple):
    """Something under a corpus's path that gives no clip."""

    kind: Literal["audio", "file", "row", "folder"]
    name: str
    reason: str
    """Worded to follow "3 files"."""


class NumberedChannels(NamedTuple):
    """A table whose `clips` have their channel as it was written, counted from one of `firsts`."""

    table: str
    firsts: set[int]
    clips: list[Utterance]


@dataclass(frozen=True)
class ReadOptions:
    """How to read a corpus. A column that is None is looked for under its usual names."""

    needs: Literal["text", "label"] | None = "text"
    audio_column: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    audio_root: str | None = None
    channel: int | None = None
    hub_config: str | None = None
    token: str | None = None
    cache_dir: str | None = None
    encoding: str | None = None
    layout: str | None = None
    without: Path | None = None
    """A folder inside the corpus that is no part of it."""
    leave_out: Callable[[Omission], object] = id
    """Told of what a reader passes over."""
    note_channels: Callable[[NumberedChannels], object] = id
    fetch: Callable[[Utterance], Utterance] = copy
    """Gives a clip that can be opened, for one whose audio may be in a store."""

    @classmethod
    def of_flags(cls, flags: dict[str, Any], needs: Any) -> "ReadOptions":
        """From those of `flags` that say how to read, which are removed."""
        return cls(needs, **{field: flags.pop(flag, None) for flag, field in _FLAGS.items()})

    def __post_init__(self) -> None:
        if not isinstance(self.channel, Integral | None):
            raise UsageError(f"The channel is {self.channel!r}. Give a number from 0.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"Unknown --encoding {self.encoding!r}. Give a name such as cp1250 or gbk.") from None


class Part(NamedTuple):
    """A file or folder of a corpus, read only if it is needed. Without a `split`, its rows name their own."""

    split: str | None
    read: Callable[[ReadOptions], Iterable[Utterance]]
    files: Sequence[Path]
    """Its manifests. Their folders are the part's own."""
    is_costly: bool = False
    """Whether reading it copies or downloads the audio."""


class AudioLocator:
    """Turns a manifest's paths into this machine's."""

    def __init__(self, folder: Path, audio_root: str | None) -> None:
        self._base = os.path.join(folder, "")
        self._root = None if audio_root is None else os.path.join(os.path.expanduser(audio_root), "")
        self._dropped: dict[str, int] = {}

    def __call__(self, written: str) -> str:
        if self._root is None and ":" in written and (is_url(written) or written.startswith("pipe:")):
            return checked(written)
        path = written.replace("\\", "/").removeprefix("./")
        if self._root is not None:
            return self._under_root(path)
        if path.startswith("~/"):
            path = os.path.expanduser(path)
        return _as_on_disk(path if path[0] == "/" or path[1:3] == ":/" else self._base + path)

    def _under_root(self, path: str) -> str:
        """The longest tail of `path` that exists under the root. Files of one folder all take the same."""
        *folders, name = path.split("/")
        key = "/".join(folders)

        def tail(dropped: int) -> str:
            return _as_on_disk(f"{self._root}{'/'.join([*filter(None, folders[dropped:]), name])}")

        if key not in self._dropped:
            found = next((count for count in range(len(folders) + 1) if os.path.isfile(tail(count))), None)
            if found is None:
                return tail(0)
            self._dropped[key] = found
        return tail(self._dropped[key])


def _as_on_disk(path: str) -> str:
    """macOS decomposes the accents in file names, and editors compose them."""
    if path.isascii() or os.path.exists(path):
        return path
    forms = (unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    return next(filter(os.path.exists, forms), path)
