"""When a worker counts as hung. Its own alarm then kills it, even where native code holds the GIL."""

import signal

SECONDS = 120.0
"""What any call may take, beside the length of its audio."""
_SLOWEST_BYTES_PER_SECOND = 1e6
_is_waiting = False


def begin(audio_seconds: float | None) -> None:
    """In a worker. None switches the alarm off."""
    global _is_waiting
    _is_waiting = audio_seconds is not None
    signal.setitimer(signal.ITIMER_REAL, 0 if audio_seconds is None else SECONDS + audio_seconds)


def allow_reading(size: int) -> None:
    """Before work that may read all of a file. It does nothing outside a worker."""
    if _is_waiting:
        left, _ = signal.getitimer(signal.ITIMER_REAL)
        signal.setitimer(signal.ITIMER_REAL, max(left, SECONDS + size / _SLOWEST_BYTES_PER_SECOND))
