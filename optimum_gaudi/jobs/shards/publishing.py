"""An output in a store, which has no append, rename or lock. It is made in a local copy, and each object sent whole."""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from ... import stores
from ...data.corpora.layouts.own_outputs import digest_of
from ...data.corpora.remote import REQUESTS_AT_ONCE

_FILES = (".jsonl", ".txt", ".srt", ".vtt", ".ctm", ".textgrid", ".csv")


def is_one_file(place: str) -> bool:
    return place.lower().endswith(_FILES) and not os.path.isdir(place)


@contextmanager
def local_copy(place: str | None) -> Iterator[Path | None]:
    """With what the store has of it already, journals included, so that the same is kept and refused as on a disk."""
    if not stores.is_url(place):
        yield None if place is None else Path(place)
        return
    assert place is not None
    folder, file = stores.split(place) if is_one_file(place) else (place.rstrip("/"), "")
    names = [name for name in stores.objects_under(folder, 1) if name.lower().endswith((*_FILES, ".npy", ".journal"))]
    own = file, ".rejected".join(os.path.splitext(file))
    names = [name for name in names if not file or name in own or name.startswith(f".{file}.")]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:

        def download(name: str) -> str:
            Path(scratch, name).write_bytes(content := stores.read(stores.join(folder, name)))
            return digest_of(content)

        def upload(path: Path) -> None:
            if before.get(path.name) != digest_of(content := path.read_bytes()):
                stores.write(stores.join(folder, path.name), content)

        before = dict(zip(names, pool.map(download, names), strict=True))
        with stores.standing_for(scratch, folder):
            yield Path(scratch, file)
        files = sorted(Path(scratch).iterdir())
        for journals_first in (True, False):
            list(pool.map(upload, [path for path in files if (path.suffix == ".journal") == journals_first]))
