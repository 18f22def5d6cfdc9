"""What a command line names as its inputs."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...errors import UsageError
from ...stores import checked, is_url, join, objects_under, split
from ..audio.decoders import AudioError
from ..audio.in_memory import InMemoryAudio
from ..utterance import Utterance
from .archives.finding import TAR, Archive, archive_at, archives_among, expanded, holds_only_archives, names_archives
from .corpus import Corpus, NoCorpusError, ReadOptions
from .layouts.folders import loose_clips
from .layouts.tree import AUDIO_SUFFIXES, TABLE_SUFFIXES, Folder
from .member_lists import names_members, parts_of
from .names import tell_namesakes_apart
from .remote import Stores, mirrored

STANDARD_INPUT, EACH = "-", "each"


Unit = Utterance | Archive
"""What a shard takes whole."""
ChooseSplit = Callable[[Corpus], str | None]


class Inputs:
    """The clips and tar shards of files, folders, corpora or a dataset, in order. A missing file will fail."""

    def __init__(
        self, inputs: Any, wanted: str | ChooseSplit | None, options: ReadOptions, allowed_stores: Sequence[str] = ()
    ) -> None:
        """With a function to choose the `wanted` split, each input must be a corpus or a tar shard."""
        self.units, self.options, self.stores, self._split = list[Unit](), options, Stores(allowed_stores), wanted
        self.split = None if callable(wanted) else wanted
        """The one that was taken. None is all."""
        self._listings: dict[str, Any] = {}
        if hasattr(inputs, "with_format") or isinstance(inputs, Mapping):
            self.units += self._selected(Corpus.open(inputs, options))
            tell_namesakes_apart(self.clips if callable(wanted) else [])
            return
        inputs = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
        if not inputs or not all(isinstance(each, str | os.PathLike) for each in inputs):
            raise UsageError("A job takes one or more paths, or a dataset. For audio in memory, use a Transcriber.")
        for name in (names := [name for each in inputs for name in expanded(checked(each))]):
            if TAR.fullmatch(name) and not os.path.isdir(name):
                self.units += filter(None, [archive_at(name, self._listings)])
            elif names_members(name):
                for part in parts_of(name, options, self.stores):
                    self.units += [part] if isinstance(part, Archive) else part.clips(options)
            else:
                self.units += self._in_a_store(name) if is_url(name) else self._on_disk(name, len(names) == 1)
        tell_namesakes_apart(self.clips)
        self._listings.clear()

    @property
    def clips(self) -> list[Utterance]:
        return [unit for unit in self.units if isinstance(unit, Utterance)]

    @property
    def is_streamed(self) -> bool:
        return any(map(needs_streaming, self.units))

    def _on_disk(self, name: str, may_be_on_the_hub: bool) -> Sequence[Unit]:
        path, options = Path(name), self.options
        if not options.layout and names_archives(name):
            return archives_among(name, objects_under(name))
        if callable(self._split):
            return self._of_corpus(name, lambda reading: Corpus.open(name, reading), str)
        if name != STANDARD_INPUT and (
            clips := self._of_corpus(name, partial(_corpus_at, name, may_be_on_the_hub), str)
        ):
            return clips
        if self._split is not None:
            raise UsageError(f"{path} is not a corpus, so it has no split {self._split!r}. Drop --split.")
        if name == STANDARD_INPUT:
            return [Utterance("stdin", _standard_input(), channel=options.channel)]
        if path.exists() and not path.is_file():  # A pipe can be read only once.
            with path.open("rb") as pipe:
                return [Utterance(path.stem, InMemoryAudio.of_file(pipe, str(path)), channel=options.channel)]
        if options.needs == "text" and path.is_file():
            return list(loose_clips(path.parent, Folder(path.parent, os.listdir(path.parent)), [path.name], options))
        return [Utterance(path.stem, str(path), channel=options.channel)]

    def _in_a_store(self, url: str) -> Sequence[Unit]:
        (folder, file), needs_text = split(url := url.rstrip("/")), self.options.needs == "text"
        stem, suffix = os.path.splitext(file)
        if suffix.lower() in AUDIO_SUFFIXES:
            clip, text = Utterance(stem, url, channel=self.options.channel), join(folder, f"{stem}.txt")
            if not (needs_text and self.stores.hold(text).version):
                return [clip]
            with mirrored(folder, dict.fromkeys([file, f"{stem}.txt"]), True) as mirror:
                home = mirror.path_of(folder)
                (found,) = loose_clips(home, Folder(home, os.listdir(home)), [file], self.options)
            return [replace(found, audio=url)]
        if suffix.lower() in TABLE_SUFFIXES:
            objects = {file: self.stores.version_of(url)}
        elif not (objects := objects_under(folder := url)):
            self.stores.version_of(url)
            return [Utterance(stem, url, channel=self.options.channel)]
        elif not self.options.layout and holds_only_archives(objects):
            return archives_among(url, objects)
        self.stores.versions |= {join(folder, name): version for name, version in objects.items()}
        with mirrored(folder, objects, needs_text) as mirror:
            return self._of_corpus(url, partial(Corpus.open, mirror.path_of(url)), mirror.url_of)

    def _of_corpus(
        self, name: str, open: Callable[[ReadOptions], Any], place_of: Callable[[str], str]
    ) -> list[Utterance]:
        def placed(clip: Utterance) -> Utterance:
            if isinstance(clip.audio, str) and (is_url(name) or is_url(clip.audio)):
                clip.audio = self.stores.check(place_of(clip.audio), name)
            return clip

        corpus = open(replace(self.options, fetch=lambda clip: self.stores.fetch(placed(copy(clip)))))
        return list(map(placed, self._selected(corpus))) if corpus else []

    def _selected(self, corpus: Corpus) -> list[Utterance]:
        wanted = self._split(corpus) if callable(self._split) else self._split
        clips, is_whole = corpus.select(wanted), corpus.splits_in(wanted) is None
        corpus.report(whole=is_whole)
        self.split = None if is_whole else wanted
        return clips


def needs_streaming(unit: Unit) -> bool:
    """Whether its audio can be had only by `streamed`."""
    return isinstance(unit, Archive) or is_url(unit.audio)


def _standard_input() -> InMemoryAudio:
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("Standard input is a terminal. Pipe audio in, or name a file in place of -.")
    return InMemoryAudio.of_file(sys.stdin.buffer, "standard input")


def _corpus_at(name: str, may_be_on_the_hub: bool, options: ReadOptions) -> Corpus | None:
    path = Path(name)
    if not (path.is_dir() or path.is_file() or (may_be_on_the_hub and not path.exists() and not path.suffix)):
        return None
    try:
        return Corpus.open(name, options)
    except NoCorpusError:
        if path.is_file():
            return None
        if options.layout:
            raise
        raise UsageError(f"The folder {path} holds no audio. Give one with recordings, or a corpus.") from None


def each_channel(clips: Sequence[Utterance]) -> Iterator[Utterance]:
    """One clip per channel of those that name none."""
    for clip in clips:
        count = 1
        with suppress(AudioError), clip.open() as decoder:  # The job reports it.
            count = decoder.channels if clip.channel is None else 1
        yield from [clip] if count == 1 else (replace(clip, channel=channel) for channel in range(count))
