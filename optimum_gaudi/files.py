"""Writing results: one writer at a time, all or nothing, and over nothing unasked."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import UsageError, first_line


def cache_folder() -> Path:
    """For what can be made again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "optimum_gaudi")


def check_writable_folder(folder: Path, flag: str) -> None:
    """Raise unless `folder` is, or can be made, a folder to write in. Creates nothing."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"{existing} is not a folder that you can write in. Choose another {flag}.")


def refuse_to_overwrite(path: Path) -> None:
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists. Choose another --output, or add --overwrite.")


@contextmanager
def sole_writer(lock_file: Path, output: Path) -> Iterator[None]:
    """The system releases the lock when its process dies. Folders made for it are removed if they stay empty."""
    made, lock = [folder for folder in lock_file.absolute().parents if not folder.exists()], FileLock(lock_file)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise UsageError(f"Another process is writing {output}. Wait for it to end, or write elsewhere.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {output} ({first_line(error)}). Choose another place.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def encoded(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="backslashreplace")


def append_durably(path: Path, content: bytes) -> None:
    """Once this returns, a power cut loses nothing that the file holds."""
    with path.open("ab") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, content: bytes, writer: str = "") -> None:
    """All or nothing. A link at `path` is replaced, not followed. So is the draft that this `writer` left if killed."""
    draft = path.with_name(f".{hashlib.sha256(os.fsencode(path.name + writer)).hexdigest()[:16]}.draft")
    try:
        draft.unlink(missing_ok=True)
        append_durably(draft, content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_files(contents: Mapping[Path, bytes]) -> None:
    """Side by side, as each waits for the disk."""
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(replace_file, contents, contents.values()))
