"""The files in a tar, from its start to its end. Python's `tarfile` alone takes a cut or damaged one for ended."""

import tarfile
import zlib
from collections.abc import Callable, Iterator
from lzma import LZMAError
from typing import IO, Any, NamedTuple

from ....errors import first_line
from ....stores import ObjectError, reaching

_BYTES_PER_REQUEST = 8 << 20


class _Header(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        was_closed, archive.is_closed = getattr(archive, "is_closed", False), False
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            archive.is_closed = type(error).__name__ == "EOFHeaderError"  # A block of zeros.
            if archive.is_closed or (was_closed and type(error).__name__ == "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(str(error)) from None


class Member(NamedTuple):
    name: str
    content: Any
    """None for a link."""
    offset: int = 0
    """A byte at which reading can start to get it. In a compressed tar that is always the first."""


def members_of(place: str, read: Callable[[str, IO[bytes]], Any], start: int = 0) -> Iterator[Member]:
    """From the byte `start` on, with what `read` makes of each one's content. Hidden files are passed over."""
    latest = None
    with reaching(place) as files, files.open(place, "rb", block_size=_BYTES_PER_REQUEST) as file:
        try:
            if start:
                file.seek(start)
            with tarfile.open(fileobj=file, mode="r|*", bufsize=1 << 16, tarinfo=_Header, ignore_zeros=True) as archive:
                is_plain = archive.fileobj.comptype == "tar"  # type: ignore[attr-defined]
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    name = member.name.removeprefix("./")
                    if not (member.isdir() or name.rpartition("/")[2].startswith(".") or name.startswith("__MACOSX")):
                        content = archive.extractfile(member) if member.isreg() and not member.issparse() else None
                        yield Member(name, content and read(name, content), (start + member.offset) * is_plain)
                        latest = name
        except (tarfile.TarError, EOFError, zlib.error, LZMAError) as error:
            where = (
                f"is cut short or damaged after {latest}" if latest else "is no tar file, or is damaged at its start"
            )
            raise ObjectError(f"{place} {where} ({first_line(error)}). Copy it again.") from None
