"""The folder that a job's shards share. Each object in it appears whole, and none is ever appended to."""

import json
import re
import threading
import uuid
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from ... import stores
from ...errors import UsageError
from .split import Shard

FORMAT = 1
BEGUN, FINISHED = "job.json", "clips.jsonl"
PACK_SECONDS, _PACK_BYTES = 5.0, 32 << 20
_SHARD = re.compile(r"shard-(\d+)-of-(\d+)")
_KEY = slice(2, 34)  # Of a pack's line.


class Store:
    def __init__(self, place: str, model: int = 0) -> None:
        """Each `model` after the first has a folder inside."""
        self.place = stores.join(place, f"model-{model + 1}") if model else place
        self._lines = lru_cache(4)(self._read_pack)

    def shards(self) -> list[Shard]:
        """Those that have been begun."""
        try:
            with stores.reaching(self.place) as files:
                names = files.ls(self.place, detail=False) if files.exists(self.place) else []
        except stores.ObjectError as error:
            raise stores.StoreError(str(error)) from None
        found = (_SHARD.fullmatch(name.rstrip("/").rpartition("/")[2]) for name in names)
        return sorted(Shard(int(each[1]), int(each[2])) for each in found if each)

    def names_in(self, shard: Shard) -> list[str]:
        return list(stores.objects_under(stores.join(self.place, str(shard)), 1))

    def rows(self, shard: Shard, name: str) -> Iterator[Any]:
        """Of its `BEGUN` or `FINISHED`. The first is the header."""
        place = stores.join(self.place, str(shard), name)
        header, *rest = stores.read(place).splitlines() or [b""]
        if not isinstance(first := _parsed(header, place), dict) or not isinstance(first.get("format"), int):
            raise _damaged(place)
        if first["format"] > FORMAT:
            raise UsageError(f"{place} was written by a newer release of optimum_gaudi. Upgrade the package.")
        yield first
        yield from (_parsed(line, place) for line in rest)

    def write(self, shard: Shard, name: str, lines: Iterable[str]) -> None:
        stores.write(stores.join(self.place, str(shard), name), "".join(f"{line}\n" for line in lines).encode())

    def index(self, shards: Iterable[Shard]) -> dict[str, str]:
        """The pack of each key that those have stored."""
        packs = [f"{shard}/{name}" for shard in shards for name in self.names_in(shard) if name.startswith("results-")]
        return {key: pack for pack in packs for key in self._lines(pack)}

    def get(self, pack: str, key: str) -> Any:
        if (line := self._lines(pack).get(key)) is None:
            raise _damaged(stores.join(self.place, pack))
        return _parsed(line, stores.join(self.place, pack))[1]

    def _read_pack(self, pack: str) -> dict[str, bytes]:
        if not re.fullmatch(r"shard-\d+-of-\d+/results-\w+\.jsonl", pack):
            raise _damaged(self.place)
        try:
            content = stores.read(stores.join(self.place, pack))
        except stores.ObjectError as error:
            raise UsageError(f"{str(error).partition('. ')[0]}. Run that shard again.") from None
        if not content.endswith(b"]\n") or b"\0" in content:
            raise _damaged(stores.join(self.place, pack))
        return {line[_KEY].decode(errors="replace"): line for line in content.splitlines()}


class Packer:
    """Writes what has gathered as a new object, every few seconds. Two runs of one shard only repeat each other."""

    def __init__(self, store: Store, shard: Shard, index: dict[str, str]) -> None:
        self._store, self._shard, self._index = store, shard, index
        self._waiting, self._size, self._errors = dict[str, str](), 0, list[Exception]()
        self._lock, self._writing, self._is_over = threading.Lock(), threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._now_and_then, name="packer", daemon=True)

    def __enter__(self) -> "Packer":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()
        self.flush()

    def put(self, key: str, value: str) -> None:
        """`value` is JSON."""
        if self._errors:
            raise self._errors[0]
        with self._lock:
            self._waiting[key], self._size = value, self._size + len(value)
        if self._size > _PACK_BYTES:
            self.flush()

    def flush(self) -> None:
        with self._writing:
            with self._lock:
                rows, self._size = dict(self._waiting), 0
            if rows:
                name = f"results-{uuid.uuid4().hex}.jsonl"
                self._store.write(self._shard, name, (f'["{key}", {value}]' for key, value in rows.items()))
                self._index.update(dict.fromkeys(rows, f"{self._shard}/{name}"))
                with self._lock:
                    self._waiting = {key: value for key, value in self._waiting.items() if key not in rows}

    def _now_and_then(self) -> None:
        while not (self._is_over.wait(PACK_SECONDS) or self._errors):
            try:
                self.flush()
            except Exception as error:
                self._errors.append(error)


def _parsed(line: bytes, place: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        raise _damaged(place) from None


def _damaged(place: str) -> UsageError:
    return UsageError(f"{place} is damaged. Delete it, and run its shard again.")
