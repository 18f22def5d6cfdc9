"""Local paths and fsspec's URLs alike. The library finds the credentials, and retries."""

import logging
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import fsspec

from .errors import UsageError, first_line
from .files import replace_file
from .log import logger

LOCAL = "file://"
_URL = re.compile(r"[A-Za-z][\w+.-]+(?:://|::)")


class StoreError(UsageError):
    """A store cannot be used, whichever object is asked for."""


class ObjectError(UsageError):
    """One object is missing or forbidden."""


def is_url(place: object) -> bool:
    return isinstance(place, str) and _URL.match(place) is not None


def checked(place: str | os.PathLike[str]) -> str:
    """A URL as it is, or a local path. What could run a command or hold a secret is refused, and not repeated."""
    if (text := os.fspath(place)).startswith("pipe:"):
        raise UsageError("A pipe: path is a command, and none is run. Name the file or its URL.")
    if not is_url(text):
        return os.path.expanduser(text)
    if "::" in text.partition("://")[0]:
        raise UsageError("A chain of URLs with :: is not followed. Name the store itself.")
    if "@" in (netloc := text.partition("://")[2].partition("/")[0]) or (text.startswith("http") and "?" in text):
        raise UsageError(
            f"A URL on {netloc.rpartition('@')[2].partition('?')[0]} has a user or a query, which results would show. "
            "Put credentials in the environment, or in fsspec's configuration."
        )
    return text.removeprefix(LOCAL)


def store_of(place: str) -> str:
    """The bucket or host."""
    parts = urlsplit(place) if is_url(place) else None
    return f"{parts.scheme}://{parts.netloc}".lower() if parts else LOCAL


def file_system(place: str) -> Any:
    if not is_url(place):
        return fsspec.filesystem("file")
    try:
        return fsspec.filesystem(place.partition("://")[0], use_listings_cache=False)
    except ImportError as error:
        remedy = "pip install '.[s3]' in this package's folder" if place.startswith("s3") else "Install that"
        raise UsageError(f"{store_of(place)} needs a package ({first_line(error)}). {remedy}.") from error
    except ValueError as error:
        raise UsageError(f"{store_of(place)} is no kind of store that fsspec knows. Check the URL.") from error


@contextmanager
def reaching(place: str) -> Iterator[Any]:
    """Its file system. Whatever that raises becomes a message."""
    try:
        yield file_system(place)
    except UsageError:
        raise
    except FileNotFoundError:
        raise ObjectError(f"{place} does not exist. Correct the name, or leave it out.") from None
    except PermissionError as error:
        remedy = "Check the credentials, and what they allow" if is_url(place) else "Check its permissions"
        raise ObjectError(f"Access to {place} was refused ({first_line(error)}). {remedy}.") from None
    except Exception as error:  # The stores' libraries share no error type.
        if not (is_url(place) or isinstance(error, OSError)):
            raise
        raise StoreError(
            f"Cannot reach {place} ({first_line(error)}). Once it can be, the same command goes on from here."
        ) from None


def join(place: str, *names: str) -> str:
    return "/".join([place.rstrip("/"), *names]) if place else "/".join(names)


def split(place: str) -> tuple[str, str]:
    """Its folder and its name."""
    return place.rpartition("/")[::2] if is_url(place) else os.path.split(place)


def version_in(info: Mapping[str, Any]) -> list[Any]:
    """The size, and what changes with the content."""
    tag = next(
        (info[key] for key in ("ETag", "etag", "md5Hash", "mtime", "LastModified", "created") if key in info), ""
    )
    return [info.get("size") or 0, str(tag)]


def objects_under(place: str, depth: int | None = None) -> dict[str, list[Any]]:
    """By their names from there on, with their versions. A folder that does not exist has none."""
    with reaching(place) as files:
        root = files._strip_protocol(place or ".").rstrip("/") + "/"
        found = files.find(place or ".", maxdepth=depth, detail=True)
    names = ((name.removeprefix(root), info) for name, info in sorted(found.items()) if name.startswith(root))
    return {name: version_in(info) for name, info in names if name and not name.endswith("/")}


def read(place: str) -> bytes:
    with reaching(place) as files:
        return files.cat_file(place)


def write(place: str, content: bytes) -> None:
    """It appears whole or not at all, also if several write it at once."""
    with reaching(place) as files:
        if is_url(place):
            files.pipe_file(place, content)
        else:
            Path(place).parent.mkdir(parents=True, exist_ok=True)
            replace_file(Path(place), content, uuid.uuid4().hex)


def remove(place: str) -> None:
    """A folder with all that it holds, if it is there."""
    with reaching(place) as files:  # Its `rm` would take brackets in a name for a pattern.
        for name in objects_under(place) if is_url(place) else ():
            files.rm_file(join(place, name))
        if not is_url(place) and os.path.isdir(place):
            shutil.rmtree(place)


@contextmanager
def standing_for(copy: str, original: str) -> Iterator[None]:
    """Inside, messages that name a temporary `copy` name its `original` instead."""

    def rename(record: logging.LogRecord) -> bool:
        record.msg, record.args = record.getMessage().replace(copy, original), ()
        return True

    logger.addFilter(rename)
    try:
        yield
    except UsageError as error:
        raise type(error)(str(error).replace(copy, original)) from None
    finally:
        logger.removeFilter(rename)
