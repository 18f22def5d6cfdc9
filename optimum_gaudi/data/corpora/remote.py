"""A corpus in a store. Its manifests are copied beside empty stand-ins for its audio, so every layout can read it."""

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any

from ...errors import UsageError, some_of
from ...log import logger
from ...stores import LOCAL, ObjectError, is_url, join, reaching, read, standing_for, store_of, version_in
from ..audio.held import Held
from ..utterance import Utterance
from .layouts.tree import AUDIO_SUFFIXES, NEVER_AUDIO, TABLE_SUFFIXES

REQUESTS_AT_ONCE = 32
_LISTS = (*TABLE_SUFFIXES, ".trans.txt", ".scp", ".wrd", ".ltr", ".unfinished", "/text", "/segments", "/utt2spk")
_BYTES_IN_ONE_REQUEST, _BYTES_PER_REQUEST = 4 << 20, 16 << 20


class Stores:
    """Those that a job may read: the ones that its inputs are in, and others that the user has allowed."""

    def __init__(self, allowed: Collection[str]) -> None:
        for name in (name for name in allowed if not is_url(name)):
            raise UsageError(f"--allowed_stores has {name}. Write a store as s3://bucket, and this machine as {LOCAL}.")
        self._allowed = set(map(store_of, allowed))
        self.versions: dict[str, list[Any]] = {}
        """Of the objects that a listing has shown."""

    def check(self, audio: str, named: str) -> str:
        """`audio`, which the input `named` lists."""
        if (store := store_of(audio)) != store_of(named) and store not in self._allowed:
            raise UsageError(f"{named} names {audio}, in another store. To read it, add --allowed_stores {store}.")
        return audio

    def version_of(self, url: str) -> list[Any]:
        if url in self.versions:
            return self.versions[url]
        with reaching(url) as files:
            return version_in(files.info(url))

    def hold(self, url: str) -> Held:
        """Empty as yet, with its version. If the object cannot be had, it has none, and says why when it is opened."""
        try:
            return Held(url, self.version_of(url))
        except ObjectError as error:
            return Held(url, problem=str(error))

    def fill(self, held: Held) -> Held:
        if not held.version:
            return held
        try:
            with reaching(held.name) as files:
                if 0 < held.version[0] < _BYTES_IN_ONE_REQUEST:  # Given a range, s3fs does not ask for the size first.
                    content = files.cat_file(held.name, start=0, end=held.version[0] + 1)
                    if len(content) == held.version[0]:
                        return held.fill(BytesIO(content))
                with files.open(held.name, block_size=_BYTES_PER_REQUEST) as file:
                    held.fill(file)
        except ObjectError as error:
            return Held(held.name, problem=str(error))
        return held

    def fetch(self, clip: Utterance) -> Utterance:
        return replace(clip, audio=self.fill(self.hold(str(clip.audio)))) if is_url(clip.audio) else clip


class Mirror:
    def __init__(self, root: str, scheme: str) -> None:
        self._root, self._scheme = root, scheme

    def path_of(self, url: str) -> Path:
        path = Path(os.path.normpath(self._root + url.removeprefix(self._scheme)))
        if not path.is_relative_to(self._root):
            raise UsageError(f"The name {url} leads out of its store. Rename that object.")
        return path

    def url_of(self, path: str) -> str:
        """What is not in the mirror stays as it is."""
        inside = os.path.normpath(path)
        return self._scheme + inside.removeprefix(self._root) if inside.startswith(self._root) else path


@contextmanager
def mirrored(folder: str, objects: Mapping[str, Any], with_texts: bool) -> Iterator[Mirror]:
    """Of the `objects` under `folder`."""
    lists, unknown, scheme = [], [], folder.partition("://")[0] + "://"
    with tempfile.TemporaryDirectory() as scratch, standing_for(root := os.path.join(scratch, ""), scheme):
        mirror = Mirror(root, scheme)
        mirror.path_of(folder).mkdir(parents=True, exist_ok=True)
        for url in (join(folder, name) for name in objects):
            if (suffix := os.path.splitext(url)[1].lower()) in (".parquet", ".arrow"):
                raise UsageError(f"{url} holds its audio inside, and is read only from a disk. Download it first.")
            is_list = url.lower().endswith(_LISTS) or (with_texts and suffix in (".txt", ".journal"))
            if is_list or suffix in AUDIO_SUFFIXES:
                (path := mirror.path_of(url)).parent.mkdir(parents=True, exist_ok=True)
                lists.append(url) if is_list else path.touch()
            elif suffix not in NEVER_AUDIO and "/." not in url:
                unknown.append(url)
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            list(pool.map(lambda url: mirror.path_of(url).write_bytes(read(url)), lists))
        if unknown:
            logger.warning("Passed over: %d objects with no ending of audio (%s).", len(unknown), some_of(unknown, 3))
        yield mirror
