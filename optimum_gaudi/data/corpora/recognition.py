"""Which layouts a folder is in, so that each of its audio files is in one part or is named as left out."""

import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from ...errors import UsageError, some_of
from ..utterance import Utterance
from .layouts import LOOSE, READERS, Omission, Part, ReadOptions
from .layouts.common import NumberedChannels, role_of
from .layouts.folders import loose_clips
from .layouts.manifests import is_own, lists_audio
from .layouts.own_outputs import LEFT_OUT, UNFINISHED
from .layouts.tree import Tree

# A larger part is read again when it is wanted, so that the splits which a command does not use take no memory.
_CLIPS_KEPT = 100_000


def file_keys() -> Callable[[object], int]:
    """A function that is equal for two paths of one file, however they are spelled."""
    real = lru_cache(4096)(os.path.realpath)

    def key(audio: object) -> int:
        if not isinstance(audio, str):
            return hash(audio)
        folder, name = os.path.split(audio)
        return hash(unicodedata.normalize("NFC", f"{real(folder)}/{name}"))

    return key


class Listing:
    """What one part holds. A part that lacks the needed column can still say which files it lists."""

    def __init__(self, part: Part, options: ReadOptions) -> None:
        self.part, self._options = part, options
        self.omissions: list[Omission] = []
        self.channels: list[NumberedChannels] = []
        """Of the latest reading."""
        self.error: UsageError | None = None
        self._kept: list[Utterance] | None = None
        self._sizes: Counter[str | None] | None = None

    def clips(self) -> list[Utterance]:
        if self._kept is None:
            self._kept = self._read(self._options)
        return self._kept

    def outline(self) -> list[Utterance]:
        """Its clips, perhaps without text or labels. It raises nothing, and keeps no large part."""
        if (clips := self._kept) is None:
            try:
                clips = self._read(self._options)
                self._kept = clips if len(clips) <= _CLIPS_KEPT or self.part.split is None else None
            except UsageError:
                try:
                    clips = self._read(replace(self._options, needs=None))
                except UsageError as error:
                    clips, self.error = [], error
        return clips

    @property
    def sizes(self) -> Counter[str | None]:
        """Clips per split. Empty for a part that has not been read."""
        return self._sizes or Counter()

    def _read(self, options: ReadOptions) -> list[Utterance]:
        omissions: list[Omission] = []
        self.channels = []
        clips = list(self.part.read(replace(options, leave_out=omissions.append, note_channels=self.channels.append)))
        self.omissions, self._sizes = omissions, Counter(clip.split for clip in clips)
        return clips


class Recognition:
    def __init__(self, root: Path, options: ReadOptions) -> None:
        self._tree, self._options, self._key = Tree(root, options.without), options, file_keys()
        for marker in [*self._tree.named(UNFINISHED, 3), *[root.parent / UNFINISHED] * root.is_file()]:
            if marker.exists() and marker.parent.resolve() != (options.without and options.without.resolve()):
                raise UsageError(f"The corpus {marker.parent} is unfinished. Run its align --cut command again.")
        self.listings: list[Listing] = []
        self.layouts: dict[str, str] = {}
        """Those that were taken, and the evidence for each."""
        self.omissions: list[Omission] = []
        self.rivalry: str | None = None
        """The refusal, if two layouts give the same audio another split or text."""
        if options.layout not in (None, *READERS, LOOSE):
            raise UsageError(f"Unknown --layout {options.layout!r}. Choose among {some_of([*READERS, LOOSE], 20)}.")
        self._claimed: set[Path] = set()
        for name, reader in READERS.items():
            is_open = not self.listings or (root.is_dir() and name != "parquet" and "dataset" not in self.layouts)
            if is_open and options.layout in (None, name):
                self._consider(name, reader)
        if root.is_dir() and "dataset" not in self.layouts:
            self._take_the_rest()
            self._note_other_files()

    def _consider(self, name: str, reader: Callable[[Tree, ReadOptions], list[Part]]) -> None:
        noting = replace(self._options, leave_out=self.omissions.append)
        try:
            parts = [part for part in reader(self._tree, noting) if self._claimed.isdisjoint(part.files)]
        except UsageError:
            if not self.listings:
                raise
            return  # Its files are named among the others.
        listings = [Listing(part, self._options) for part in parts]
        if self.listings and listings:
            listings = self._without_repeats(name, listings)
        if listings:
            self.layouts[name] = self._names_of(listings)
            self.listings += listings
        self._claimed.update(path for part in parts for path in part.files)

    def _without_repeats(self, name: str, later: list[Listing]) -> list[Listing]:
        """Those that list other audio than the layouts taken so far."""
        known: dict[int, set[int]] = {}
        for clip in (clip for listing in self.listings for clip in listing.outline()):
            known.setdefault(self._key(clip.audio), set()).add(_reading_of(clip))
        kept = []
        for listing in later:
            clips = listing.outline()
            shared = [clip for clip in clips if self._key(clip.audio) in known]
            if clips and not shared:
                kept.append(listing)
                continue
            why = "that repeat what another manifest lists" if shared else "that cannot be read as a manifest"
            self.omissions += (Omission("file", str(path), why) for path in listing.part.files)
            unlike = next((clip for clip in shared if _reading_of(clip) not in known[self._key(clip.audio)]), None)
            if unlike is not None and self.rivalry is None:
                first, evidence = next(iter(self.layouts.items()))
                self.rivalry = (
                    f"In {self._tree.root}, {evidence} and {self._names_of(later)} give {unlike.id} another split or "
                    f"text. Choose with --layout {first} or --layout {name}."
                )
        return kept

    def _take_the_rest(self) -> None:
        """Audio that no manifest lists is loose, except in a manifest's own folder."""
        options, root, needs = self._options, self._tree.root, self._options.needs
        owned = {path.parent for listing in self.listings for path in listing.part.files}
        clips: list[Utterance] = []
        omissions: list[Omission] = []
        noting = replace(options, leave_out=omissions.append)
        for folder in self._tree.walk():
            names = list(folder.audio(self._unlisted(folder.path, folder.names)))
            if options.layout not in (None, LOOSE) or not owned.isdisjoint([folder.path, *folder.path.parents]):
                omissions += (Omission("audio", str(folder.path / name), "that no manifest lists") for name in names)
                continue
            for clip in loose_clips(root, folder, names, noting):
                if self.listings and needs is not None and clip.text is None:
                    omissions.append(Omission("audio", str(clip.audio), "that no manifest lists"))
                else:
                    clips.append(clip)
        self.omissions += omissions
        if clips and (needs != "text" or any(clip.text is not None for clip in clips)):
            _take_splits_for_classes(clips, needs)
            self.listings.append(Listing(Part(None, lambda options: clips, []), options))
            self.layouts[LOOSE] = "audio files" + (" with a .txt beside them" if needs == "text" else " in no manifest")

    def _unlisted(self, folder: Path, names: list[str]) -> list[str]:
        if not self.listings:
            return names
        if not self._tree.has_audio and all(listing.part.is_costly for listing in self.listings):
            return []
        keys = np.fromiter((self._key(os.path.join(folder, name)) for name in names), np.int64, len(names))
        found = self._listed[np.searchsorted(self._listed, keys).clip(max=len(self._listed) - 1)] == keys
        return [name for name, is_listed in zip(names, found.tolist(), strict=True) if not is_listed]

    @cached_property
    def _listed(self) -> np.ndarray:
        def keys() -> Iterator[int]:
            yield 0
            for listing in self.listings:
                yield from (self._key(clip.audio) for clip in listing.outline())

        return np.sort(np.fromiter(keys(), np.int64))

    def _note_other_files(self) -> None:
        for folder, reason in self._tree.unlistable.items():
            self.omissions.append(Omission("folder", folder, f"that cannot be entered ({reason})"))
        for path in self._tree.named("*", 3):
            if path not in self._claimed and path.suffix.lower() in (".csv", ".tsv", ".jsonl"):
                if is_own(path, self._options):
                    if path.name != LEFT_OUT:  # Nobody expects that one to be read.
                        self.omissions.append(Omission("file", str(path), "that optimum-gaudi wrote"))
                elif lists_audio(path, self._options):
                    self.omissions.append(Omission("file", str(path), "that may be manifests, and are read if named"))

    def _names_of(self, listings: Iterable[Listing]) -> str:
        root = self._tree.root if self._tree.root.is_dir() else self._tree.root.parent
        return some_of([path.relative_to(root) for listing in listings for path in listing.part.files], 3)


def _reading_of(clip: Utterance) -> int:
    role = role_of(clip.split)
    return hash((None if role == "train" else role, " ".join((clip.text or "").split()), clip.offset or 0))


def _take_splits_for_classes(clips: Sequence[Utterance], needs: str | None) -> None:
    """Among the folders car, bus and train, the last is a class too."""
    if needs == "label" and all((clip.split is None) != (clip.label is None) for clip in clips):
        named = {clip.split for clip in clips}
        if None in named and all(role_of(split) in (None, "train") for split in named):
            for clip in clips:
                clip.split, clip.label = None, clip.label or clip.split
