"""The tar shards that a folder, a glob or a brace range names, and the manifest that belongs to each."""

import glob
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from braceexpand import braceexpand

from ....errors import UsageError
from ....stores import ObjectError, is_url, join, objects_under, reaching, split, version_in
from ..json_lines import Lines
from ..layouts.tree import AUDIO_SUFFIXES

TAR = re.compile(r".*\.(tar|tgz|tar\.(gz|bz2|xz))", re.IGNORECASE)
MOST_NAMES = 1_000_000
_SHAR, _NEMO = re.compile(r"(\w+)\.(\d+)\.tar"), re.compile(r"audio_(\d+)\.tar")
_OTHER_CORPUS = re.compile(r"metadata\.(csv|tsv|jsonl)|wav\.scp|.*\.(parquet|arrow)")


@dataclass(frozen=True)
class Archive:
    place: str
    version: list[Any]
    """Its size, and what changes with its content or its manifest's."""
    kind: str = "WebDataset"
    manifest: str | None = None
    number: int | None = None
    """Its `shard_id` in a manifest that lists all shards."""
    lines: Lines | None = None
    """Its part of a manifest whose rows name members, as `filter` writes."""

    @property
    def id(self) -> str:
        return split(self.place)[1]


def expanded(name: str) -> list[str]:
    """What a brace range or a glob stands for, in order. A name that exists, or has neither, stands for itself."""
    pattern = name.replace("_OP_", "{").replace("_CL_", "}")
    if not (glob.has_magic(pattern) or "{" in pattern) or (not is_url(name) and os.path.lexists(name)):
        return [name]
    if any(
        abs(int(last) - int(first)) > MOST_NAMES for first, last in re.findall(r"(\d{1,99})\.\.(\d{1,99})", pattern)
    ):
        raise UsageError(f"{name} has a range of over {MOST_NAMES:,} names. Name their folder.")
    try:
        names = list(islice(braceexpand(pattern, escape=False), MOST_NAMES + 1))
    except ValueError:
        return [name]
    if len(names) > MOST_NAMES:
        raise UsageError(f"{name} stands for over {MOST_NAMES:,} names. Name their folder.")
    return [found for each in names for found in _matches(each)]


def _matches(pattern: str) -> list[str]:
    """Without any, the pattern itself, which then fails as a missing file."""
    if not glob.has_magic(pattern):
        return [pattern]
    if not is_url(pattern):
        return sorted(glob.glob(pattern, recursive=True)) or [pattern]
    with reaching(pattern) as files:
        return (
            [pattern]
            if files.isfile(pattern)
            else sorted(map(files.unstrip_protocol, files.glob(pattern))) or [pattern]
        )


def names_archives(name: str) -> bool:
    """Whether a local path is a tar shard, or a folder of those."""
    if not os.path.isdir(name):
        return TAR.fullmatch(name) is not None
    return holds_only_archives(file for _, _, files in os.walk(name) for file in files)


def holds_only_archives(names: Any) -> bool:
    """Of the files in and below a folder. One that was unpacked where it lay holds its audio too."""
    found = False
    for name in names:
        file = name.rpartition("/")[2].lower()
        if os.path.splitext(file)[1] in AUDIO_SUFFIXES or _OTHER_CORPUS.fullmatch(file):
            return False
        found = found or (TAR.fullmatch(file) is not None and not file.startswith("."))
    return found


def archives_among(folder: str, objects: Mapping[str, list[Any]]) -> list[Archive]:
    """Those of a folder's `objects` that hold audio, in the order of their numbers."""
    names = [name for name in objects if TAR.fullmatch(name) and not re.search(r"(^|/)\.", name)]
    names.sort(
        key=lambda name: [int(each) if odd % 2 else each for odd, each in enumerate(re.split(r"([0-9]+)", name))]
    )
    return list(filter(None, (_archive(folder, name, objects.get) for name in names)))


def archive_at(place: str, listings: dict[str, Mapping[str, list[Any]]]) -> Archive | None:
    """`listings` keeps each folder's, which a range's other names need too."""
    folder, name = split(place)
    if folder not in listings:
        listings[folder] = {}
        with suppress(ObjectError):
            manifests = objects_under(join(folder, "sharded_manifests"), 1)
            listings[folder] = objects_under(folder, 1) | {f"sharded_manifests/{x}": manifests[x] for x in manifests}
    return _archive(folder, name, listings[folder].get if name in listings[folder] else partial(_asked_for, folder))


def _asked_for(folder: str, name: str) -> list[Any] | None:
    """Where a folder cannot be listed, as on the web."""
    with suppress(ObjectError), reaching(place := join(folder, name)) as files:
        return version_in(files.info(place))
    return None


def _archive(folder: str, name: str, version_of: Callable[[str], Any]) -> Archive | None:
    """None for one of Shar's other fields, such as features."""
    inner, slash, file = name.rpartition("/")
    candidates: list[tuple[str, str, int | None]] = []
    if shar := _SHAR.fullmatch(file):
        candidates = [("Shar", f"cuts.{shar[2]}.jsonl{ending}", None) for ending in (".gz", "")]
    elif nemo := _NEMO.fullmatch(file):
        candidates = [("NeMo", f"sharded_manifests/manifest_{nemo[1]}.json", None)]
        candidates += [("NeMo", "tarred_audio_manifest.json", int(nemo[1]))]
    place, version = join(folder, name), version_of(name) or [0, ""]
    for kind, manifest, number in candidates:
        if listed := version_of(manifest := f"{inner}{slash}{manifest}"):
            is_audio = not shar or shar[1] == "recording"
            return Archive(place, [*version, *listed], kind, join(folder, manifest), number) if is_audio else None
    return Archive(place, version)
