"""A corpus: choosing its splits, and accounting for what is not in them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ...errors import UsageError, some_of
from ...log import logger
from ...stores import checked, is_url
from ..utterance import Utterance
from .archives.finding import names_archives
from .holdout import Holdout
from .layouts import LOOSE, Omission, Part, ReadOptions, read_dataset, read_hub_dataset
from .layouts.common import ROLES, role_of
from .layouts.excerpts import first_channel
from .recognition import Listing, Recognition

__all__ = ["ALL", "Corpus", "NoCorpusError", "Omission", "ReadOptions", "summaries"]

ALL = "all"
"""In place of a split, every clip."""
_UNITS = {"audio": "audio files", "file": "other files", "row": "rows", "folder": "folders"}


class NoCorpusError(UsageError):
    """The path holds nothing that has what the options need."""


class Corpus:
    is_streamed = False
    """If so, `select` gives only a sample."""

    def __init__(
        self,
        name: str,
        listings: Sequence[Listing],
        layouts: Mapping[str, str],
        omissions: Sequence[Omission] = (),
        rivalry: str | None = None,
    ) -> None:
        self.name, self.layouts, self._listings = name, layouts, listings
        self._omissions, self._rivalry, self._is_reported = omissions, rivalry, False

    @classmethod
    def open(cls, data: Any, options: ReadOptions) -> "Corpus":
        """A folder, a manifest, a name on the Hub, or a `datasets` object."""

        def of_dataset(name: str, parts: Sequence[Part], evidence: str) -> "Corpus":
            return cls(name, [Listing(part, options) for part in parts], {"dataset": evidence})

        if isinstance(data, Corpus):
            return data
        if is_url(data):
            raise UsageError(f"{checked(data)} is a URL, which this command does not read. Download it first.")
        if not isinstance(data, str | os.PathLike):
            return of_dataset("the dataset", read_dataset(data), "in memory")
        root = Path(data).expanduser()
        if options.audio_root is not None and not Path(options.audio_root).expanduser().is_dir():
            raise UsageError(f"--audio_root {options.audio_root} is not a folder. Name the one that holds the audio.")
        if not root.exists():
            if isinstance(data, str) and re.fullmatch(r"\w[\w-]*/\w[\w.-]*|\w[\w-]*", data):
                return of_dataset(data, read_hub_dataset(data, options), "from the Hub")
            raise UsageError(f"The corpus {root} does not exist. Give a folder, a manifest or a name on the Hub.")
        found = Recognition(root, options)
        if not found.listings:
            if names_archives(str(root)):
                raise NoCorpusError(f"{root} is tar shards, which this command does not read. Unpack them first.")
            what = f"not in the layout {options.layout}" if options.layout else "in none of the known layouts"
            others = "".join(f" It has {line}." for line in summaries(found.omissions))
            raise NoCorpusError(
                f"No corpus in {root}: it is {what}.{others} "
                f"Add a metadata.csv with the columns file_name and {options.needs or 'text'}, or name your manifest."
            )
        if found.rivalry and options.needs:
            raise UsageError(found.rivalry)
        return cls(str(root), found.listings, found.layouts, found.omissions, found.rivalry)

    @property
    def splits(self) -> list[str]:
        """Clips in no split are the split "train", where there is a held-out split and none of that name."""
        if self._rivalry:
            raise UsageError(self._rivalry)
        return sorted(filter(None, {name or self._name_of_the_rest for name in self._written_splits}))

    def splits_for(self, *roles: str, apart_from: Any = (), or_else: str | None = None) -> str | None:
        """An expression for the first of "train", "test" and "validation" that there is: "test", or "test-a+test-b".

        A folder that may or may not be a split is refused, if `or_else` names the flags that decide: "--split {}".
        """
        splits = [split for split in self.splits if split not in apart_from]
        if or_else is not None and (folder := self._doubtful_split()):
            raise UsageError(
                f"In {self.name}, {folder} may be a held-out split, or a folder like those beside it. "
                f"Choose with {or_else.format(folder)}."
            )
        for role in roles:
            exact = [split for split in splits if re.fullmatch(ROLES[role], split, re.IGNORECASE)]
            if matches := exact or [split for split in splits if role_of(split) == role]:
                return "+".join(matches)
        return None

    def select(self, expression: str | None = None) -> list[Utterance]:
        """The utterances of a split, of several joined with "+", or of all for None or "all"; in corpus order."""
        names = self.splits_in(expression)
        wanted = [each for each in self._listings if names is None or each.part.split in (None, *names)]
        clips = [clip for listing in wanted for clip in self._named(self._counted_from_zero(listing, listing.clips()))]
        clips = [clip for clip in clips if names is None or clip.split in names]
        if any(listing.part.split == "validated" for listing in wanted):  # Common Voice's holds the other splits.
            others = {clip.audio for clip in clips if clip.split != "validated"}
            clips = [clip for clip in clips if clip.split != "validated" or clip.audio not in others]
        if not clips:
            what = f"The split {expression} of" if names else "The corpus"
            raise UsageError(f"{what} {self.name} is empty. List at least one clip in its manifest.")
        return clips

    def whole(self, clips: list[Utterance]) -> list[Utterance]:
        """All those that the selected `clips` stand for, ready to be opened."""
        return clips

    def sampled(self, clips: Sequence[Utterance]) -> list[Utterance]:
        """Of the selected `clips`, those that were not picked for being unusual."""
        return list(clips)

    def hold_out(self, clips: list[Utterance], holdout: Holdout) -> list[Utterance]:
        """Those of the selected `clips` that are not to be trained on, ready to be opened."""
        return list(filter(holdout, clips))

    def has_split(self, name: str) -> bool:
        with suppress(UsageError):
            self.splits_in(name)
            return True
        return False

    def splits_in(self, expression: str | None) -> set[str] | None:
        if expression is None or (expression == ALL and ALL not in self._written_splits):
            return None
        return {self._split_called(name.strip()) for name in expression.split("+")}

    def held_out(self, apart_from: Collection[str | None]) -> Iterator[Utterance]:
        """The clips of the test and validation splits, as far as they are files."""
        names = {name for name in self.splits if role_of(name) in ("test", "validation") and name not in apart_from}
        for listing in self._listings if names else ():
            if listing.part.split in (None, *names) and not listing.part.is_costly:
                clips = self._counted_from_zero(listing, listing.outline())
                yield from (clip for clip in clips if clip.split in names)

    def omissions(self, whole: bool) -> list[Omission]:
        """What is in no split that could be chosen. Clips without a split are not, if the `whole` corpus is used."""
        found = [*self._omissions, *(omission for listing in self._listings for omission in listing.omissions)]
        for listing in self._listings:
            if listing.error is not None:
                found += (Omission("file", str(path), "that cannot be read") for path in listing.part.files)
            if not whole and listing.sizes[None] and self._name_of_the_rest is None:
                found += (Omission("audio", str(c.audio), "in no split") for c in listing.outline() if c.split is None)
        return found

    def describe(self) -> str:
        sizes = Counter[str | None]()
        for listing in self._listings:
            for name, count in listing.sizes.items():
                sizes[name or self._name_of_the_rest] += count
        names = sorted(filter(None, {*sizes, *self._written_splits}))
        splits = [f"{name} {sizes[name]}" if name in sizes else name for name in names]
        splits += [f"no split {sizes[None]}"] if sizes[None] else []
        layouts = " and ".join(f"{name} ({evidence})" for name, evidence in self.layouts.items())
        return f"Layout {layouts}. Clips: {some_of(splits, 12)}."

    def report(self, whole: bool) -> None:
        """Log what it is, and what of it is left out. A second call adds nothing."""
        if self._is_reported:
            return
        self._is_reported = True
        lines = summaries(self.omissions(whole))
        logger.info("Corpus %s. %s%s", self.name, self.describe(), "" if lines else " No file or row is passed over.")
        for line in lines:
            logger.warning("Passed over: %s.", line)

    @cached_property
    def _written_splits(self) -> set[str | None]:
        names = set[str | None]()
        for listing in self._listings:
            names |= {listing.part.split} if listing.part.split else {clip.split for clip in listing.clips()}
        return names

    @cached_property
    def _name_of_the_rest(self) -> str | None:
        roles = {role_of(name) for name in self._written_splits if name}
        return "train" if None in self._written_splits and "train" not in roles and any(roles) else None

    def _counted_from_zero(self, listing: Listing, clips: list[Utterance]) -> list[Utterance]:
        """The `clips` that `listing` has just given, with channel numbers that mean the same in the whole corpus."""
        for column in list(listing.channels):
            first = self._first_channel
            while column.clips:
                clip = column.clips.pop()
                clip.channel = (clip.channel or 0) - first
        return clips

    @cached_property
    def _first_channel(self) -> int:
        for listing in self._listings:
            if not listing.channels:
                listing.outline()
        return first_channel([column for listing in self._listings for column in listing.channels])

    def _named(self, clips: list[Utterance]) -> list[Utterance]:
        for clip in clips if self._name_of_the_rest else ():
            clip.split = clip.split or self._name_of_the_rest
        return clips

    def _doubtful_split(self) -> str | None:
        """A folder such as Dev, where no folder is called train and others lie beside it."""
        roles = {name: role_of(name) for name in self._written_splits}
        if "train" in roles.values() or not self.layouts.keys() <= {LOOSE, "metadata", "manifest"}:
            return None
        parents, folders = dict[Path, str](), set[Path]()
        for listing in self._listings if any(roles.values()) else ():
            for split, folder in {(clip.split, os.path.dirname(str(clip.audio))) for clip in listing.outline()}:
                chain = [Path(folder), *Path(folder).parents]
                if split is None or not roles.get(split):
                    folders.update(chain)
                elif own := next((each for each in chain if each.name.lower() == split.lower()), None):
                    parents[own.parent] = split
        return next(
            (parents[folder.parent] for folder in sorted(folders) if folder.parent in parents and folder.name), None
        )

    def _split_called(self, name: str) -> str:
        """The Hub says "validation" where toolkits say "dev" or "valid"."""
        matches = [split for split in self.splits if split.lower() == name.lower()]
        if not matches and name == "validation":
            matches = [split for split in self.splits if re.fullmatch(ROLES[name], split, re.IGNORECASE)]
        if name in matches or len(matches) == 1:
            return name if name in matches else matches[0]
        remedy = f"Choose among {some_of(self.splits, 12)}" if self.splits else "It has none, so name no split"
        raise UsageError(f"The corpus {self.name} has no split {name!r}. {remedy}.")


def summaries(omissions: Sequence[Omission]) -> list[str]:
    groups = defaultdict(list)
    for omission in omissions:
        groups[omission.kind, omission.reason].append(omission.name)
    return [f"{len(names)} {_UNITS[kind]} {reason} ({some_of(names, 3)})" for (kind, reason), names in groups.items()]
