"""The clips that a command line names, and a distinct name for each."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...errors import UsageError
from ..audio.decoders import AudioError
from ..audio.in_memory import InMemoryAudio
from ..utterance import Utterance
from .corpus import Corpus, NoCorpusError, ReadOptions
from .layouts.folders import loose_clips
from .layouts.tree import Folder

STANDARD_INPUT, EACH = "-", "each"


def gather_inputs(inputs: Any, split: str | None, options: ReadOptions) -> list[Utterance]:
    """The clips of files, folders, corpora or a dataset, in order. A missing file is one clip that will fail."""
    if hasattr(inputs, "with_format"):
        return Corpus.open(inputs, options).select(split)
    clips, inputs = [], [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not inputs or not all(isinstance(each, str | os.PathLike) for each in inputs):
        raise UsageError("A job takes one or more paths, or a dataset. For audio in memory, use a Transcriber.")
    for name in map(os.fspath, inputs):
        path = Path(name).expanduser()
        if name != STANDARD_INPUT and (corpus := _corpus_at(name, path, options, may_be_on_the_hub=len(inputs) == 1)):
            clips += corpus.select(split)
            corpus.report(whole=corpus.splits_in(split) is None)
        elif split is not None:
            raise UsageError(f"{path} is not a corpus, so it has no split {split!r}. Drop --split.")
        elif name == STANDARD_INPUT:
            clips.append(Utterance("stdin", _standard_input(), channel=options.channel))
        elif path.exists() and not path.is_file():  # A pipe can be read only once.
            with path.open("rb") as pipe:
                clips.append(Utterance(path.stem, InMemoryAudio.of_file(pipe, str(path)), channel=options.channel))
        elif options.needs == "text" and path.is_file():
            clips += loose_clips(path.parent, Folder(path.parent, os.listdir(path.parent)), [path.name], options)
        else:
            clips.append(Utterance(path.stem, str(path), channel=options.channel))
    tell_namesakes_apart(clips)
    return clips


def _standard_input() -> InMemoryAudio:
    if sys.stdin is None or sys.stdin.isatty():
        raise UsageError("Standard input is a terminal. Pipe audio in, or name a file in place of -.")
    return InMemoryAudio.of_file(sys.stdin.buffer, "standard input")


def _corpus_at(name: str, path: Path, options: ReadOptions, may_be_on_the_hub: bool) -> Corpus | None:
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


def wanted_names(clips: Sequence[Utterance]) -> Iterator[str]:
    """Each id on one line, with the channel where a recording is there with several."""
    channels = defaultdict(set)
    for clip in (clip for clip in clips if clip.channel is not None):
        channels[clip.id, clip.audio].add(clip.channel)
    for clip in clips:
        has_several = clip.channel is not None and len(channels[clip.id, clip.audio]) > 1
        yield " ".join(clip.id.split()) + (f"-ch{clip.channel}" if has_several else "")


class Names:
    """Numbers a name that is taken, even in another case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._copies = {name.casefold() for name in taken}, Counter[str]()

    def new(self, wanted: str) -> str:
        name = wanted
        while name.casefold() in self._taken:
            self._copies[wanted] += 1
            name = f"{wanted}-{self._copies[wanted] + 1}"
        self._taken.add(name.casefold())
        return name


def distinct_names(clips: Sequence[Utterance]) -> list[str]:
    return list(map(Names().new, wanted_names(clips)))


def tell_namesakes_apart(clips: Sequence[Utterance]) -> None:
    """Where different files share a stem that is their id, it becomes as much of the path as differs."""
    by_id = defaultdict(list)
    for clip in clips:
        if isinstance(clip.audio, str) and clip.id == os.path.splitext(os.path.basename(clip.audio))[0]:
            by_id[clip.id].append(clip)
    for group in by_id.values():
        if len(group) > 1 and len(paths := {os.path.abspath(str(clip.audio)) for clip in group}) > 1:
            common = os.path.commonpath(list(paths))
            stems_differ = len({os.path.splitext(path)[0] for path in paths}) == len(paths)
            for clip in group:
                relative = Path(os.path.relpath(str(clip.audio), common))
                clip.id = (relative.with_suffix("") if stems_differ else relative).as_posix()
