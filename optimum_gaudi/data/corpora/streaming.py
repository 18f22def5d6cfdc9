"""Reading tar shards and stores ahead of the work, within bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from itertools import groupby
from queue import Empty, Queue
from typing import Any

from ...stores import is_url
from ..audio.held import Held
from ..utterance import Utterance
from .archives.finding import Archive
from .archives.reading import clips_of
from .corpus import ALL
from .inputs import Inputs, Unit
from .remote import REQUESTS_AT_ONCE, Stores

_CLIPS_AHEAD, _BYTES_AHEAD = 64, 1 << 30


def streamed(
    inputs: Inputs, units: Iterable[Unit], is_needed: Callable[[Unit], bool] = bool
) -> Generator[tuple[Unit, Utterance | None], None, None]:
    """Each clip in order, with the unit that it is of. An archive ends with None.

    What is not needed is not read: an archive gives only the None, and an object's clip cannot be opened.
    """
    queue, is_over = Queue[Any](_CLIPS_AHEAD), threading.Event()

    def read() -> None:
        try:
            with closing(_each(inputs, units, is_needed)) as pairs:
                for pair in pairs:
                    queue.put(pair)
                    if is_over.is_set():
                        return
            queue.put(None)
        except Exception as error:
            queue.put(error)

    threading.Thread(target=read, name="reader", daemon=True).start()
    try:
        while item := queue.get():
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        is_over.set()
        with suppress(Empty):
            while True:
                queue.get_nowait()


def _each(inputs: Inputs, units: Iterable[Unit], is_needed: Callable[[Unit], bool]) -> Generator[Any, None, None]:
    splits = None if inputs.split in (None, ALL) else {name.strip().lower() for name in str(inputs.split).split("+")}
    for is_archive, some in groupby(units, lambda unit: isinstance(unit, Archive)):
        run: Iterator[Any] = some
        for archive in run if is_archive else ():
            for clip in clips_of(archive, inputs.options) if is_needed(archive) else ():
                if splits is None or (clip.split or "").lower() in splits or not getattr(clip.audio, "version", None):
                    yield archive, clip
            yield archive, None
        yield from fetched(inputs.stores, run, is_needed)


def fetched(stores: Stores, clips: Iterable[Utterance], is_needed: Callable[[Unit], bool]) -> Iterator[Any]:
    """Each clip, and its copy that holds its audio. Many at once, as each request mostly waits.

    Neighbours that are parts of one object share it.
    """

    def fetch(parts: list[Utterance]) -> list[tuple[Utterance, Utterance]]:
        if not is_url(url := parts[0].audio):
            return list(zip(parts, parts, strict=True))
        held = stores.hold(str(url))
        if any(is_needed(replace(clip, audio=held)) for clip in parts):
            held = stores.fill(held)
        return [(clip, replace(clip, audio=held)) for clip in parts]

    pool, ahead, largest = ThreadPoolExecutor(REQUESTS_AT_ONCE), deque[Any](), 0
    try:
        for _, parts in groupby(clips, lambda clip: clip.audio):
            ahead.append(pool.submit(fetch, list(parts)))
            while ahead and len(ahead) > (min(REQUESTS_AT_ONCE, _BYTES_AHEAD // largest) if largest else 1):
                yield from (pairs := ahead.popleft().result())
                audio = pairs[0][1].audio
                largest = max(largest, 1, audio.version[0] if isinstance(audio, Held) and audio.version else 0)
        while ahead:
            yield from ahead.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
