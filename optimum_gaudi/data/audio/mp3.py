"""The true length of an MP3 that carries no length tag, from its frame headers."""

import io
import mmap
from typing import IO, Any

# Layer III, by whether it is MPEG-1.
_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_RATES = (44_100, 48_000, 32_000, 0)
_LARGEST_TRAILER = 4096


def count_samples(file: IO[bytes]) -> int | None:
    """None where the file has a tag, or is not a plain run of frames. Leaves the file's position alone."""
    if isinstance(file, io.BytesIO):
        return _count(file.getvalue())
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _count(data)


def _count(data: Any) -> int | None:
    position = samples = 0
    if data[:3] == b"ID3":
        position = 10 + sum(byte << shift for byte, shift in zip(data[6:10], (21, 14, 7, 0), strict=False))
    if any(tag in data[position : position + 48] for tag in (b"Xing", b"Info")):
        return None
    while position + 4 <= len(data):
        sync, kind, speed = data[position : position + 3]
        version = kind >> 3 & 3
        kilobits, rate = _KILOBITS[version == 3][speed >> 4], _RATES[speed >> 2 & 3] >> (2, 0, 1, 0)[version]
        if sync != 0xFF or kind & 0xE6 != 0xE2 or not kilobits or not rate:
            break
        per_frame = 1152 if version == 3 else 576
        samples += per_frame
        position += per_frame * 125 * kilobits // rate + (speed >> 1 & 1)
    return samples if len(data) - position < _LARGEST_TRAILER else None
