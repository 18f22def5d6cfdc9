"""A distinct name for each clip of a job."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..utterance import Utterance


def wanted_names(clips: Sequence[Utterance]) -> Iterator[str]:
    """Each id on one line, with the channel where a recording is there with several."""
    channels = defaultdict(set)
    for clip in (clip for clip in clips if clip.channel is not None):
        channels[clip.id, str(clip.audio)].add(clip.channel)
    for clip in clips:
        has_several = clip.channel is not None and len(channels[clip.id, str(clip.audio)]) > 1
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
