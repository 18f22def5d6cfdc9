"""Choosing the library that reads all of a file, by comparing its header with how far each library gets."""

from contextlib import suppress
from typing import Any

import soundfile

from .blocks import DAMAGED, TRUNCATED, UNDERSTATED, UnreadAudioError
from .sndfile import UNKNOWN_LENGTH, Sound, open_track
from .tails import Tail

FAULTS = (OSError, soundfile.SoundFileError)
_SLACK_SECONDS, _SLACK_BYTES, _ID3V1_BYTES = 0.1, 512, 128
_MP3_FRAME_SECONDS, _MP3_FRAME_BYTES = 0.02, 2048  # The shortest, and more than the largest.


def readers_of(whole: Tail) -> list[Any]:
    """A `Sound` or a `Track`; for MP3 files that were joined, one for each."""
    reader, rest = _first_in(whole)
    readers = [reader]
    while rest and (following := _following(rest)):
        reader, rest = following
        readers.append(reader)
    return readers


def _first_in(part: Tail) -> tuple[Any, Tail | None]:
    """The reader, and what follows an MP3 that states its length."""
    try:
        sound = Sound(part)
    except soundfile.SoundFileError:
        return open_track(part), None
    if sound.frames >= UNKNOWN_LENGTH:
        return sound.track, None
    if sound.format == "MP3":
        return _mp3(sound, part)
    return {"OGG": _ogg, "FLAC": _flac, "NIST": _nist}.get(sound.format, _uncompressed)(sound, part), None


def _following(rest: Tail) -> tuple[Any, Tail | None] | None:
    """None if `rest` is only tags, which no library decodes."""
    for part in (rest.after(_ID3V1_BYTES), rest) if rest.head(3) == b"TAG" else (rest,):
        with suppress(*FAULTS):
            reader, after = _first_in(part)
            if next(reader.blocks(0, {}), None):
                return reader, after
    if rest.holds_more_than(_SLACK_BYTES) and not rest.is_tag():
        raise OSError("an MP3 file is followed by data that is neither a tag nor readable audio")
    return None


def _mp3(sound: Sound, part: Tail) -> tuple[Any, Tail | None]:
    """FFmpeg counts the frames that are there. libsndfile believes the length tag, and without one it guesses."""
    if sound.is_as_encoded():
        return sound, None
    track = sound.track
    surplus = track.seconds - sound.seconds
    if not track.has_length_tag:
        track.seconds = sound.seconds if 0 < surplus <= _SLACK_SECONDS else track.seconds
        return track, None
    if surplus < -_MP3_FRAME_SECONDS:
        return _noting(track, TRUNCATED), None
    goes_on = surplus > 2 * _SLACK_SECONDS or len(part) - track.last_position > _MP3_FRAME_BYTES
    return sound, part.after(sound.bytes_read()) if goes_on else None


def _ogg(sound: Sound, part: Tail) -> Any:
    """libsndfile reads only the first file of a chain, and closes up what is lost."""
    track = sound.track
    if sound.has_junk and not sound.is_cut:
        track.refuse_what_is_unread()
    is_whole = not track.repairs and track.seconds - sound.seconds < _SLACK_SECONDS
    return _noting(sound if is_whole else track, TRUNCATED if sound.is_cut else None)


def _flac(sound: Sound, part: Tail) -> Any:
    """FFmpeg counts the frames that are there, and takes whatever follows the last for a part of it."""
    if (track := sound.track).seconds > sound.seconds + 1e-3:
        return _noting(track, UNDERSTATED)
    if part.after(track.last_position).holds_more_than(4 * track.channels * track.longest_packet + _SLACK_BYTES):
        raise UnreadAudioError(track.seconds)
    return sound


def _nist(sound: Sound, part: Tail) -> Any:
    """libsndfile takes the length from the file's size, and FFmpeg from its header."""
    stated = sound.track.stated_seconds or sound.seconds
    if sound.seconds > stated + _SLACK_SECONDS:
        raise UnreadAudioError(stated)
    return _noting(sound, TRUNCATED if stated > sound.seconds + 1e-3 else None)


def _uncompressed(sound: Sound, part: Tail) -> Any:
    """Chunks may follow the samples, up to the size that the header states."""
    read = sound.bytes_read()
    samples_follow = not part.after(read).head(5).lstrip(b"\0")[:3].isalnum()
    if sound.format.startswith("WAV") and samples_follow and len(part) - read > _SLACK_BYTES:
        track = open_track(part, to_the_end=True)  # Its recorder died before it wrote the sizes.
        if track.seconds >= sound.seconds + _SLACK_SECONDS and not _holds_audio(part.after(read)):
            return _noting(track, UNDERSTATED)
    # In W64, libsndfile reads on to the file's end.
    rest = part.after(sound.stated_bytes if sound.format == "W64" else max(read, sound.stated_bytes))
    bytes_of_slack = max(round(_SLACK_SECONDS * read / max(sound.seconds, _SLACK_SECONDS)), _SLACK_BYTES)
    if rest.holds_more_than(bytes_of_slack) and (not rest.is_tag() or _holds_audio(rest)):
        raise UnreadAudioError(sound.seconds * min((rest.start - part.start) / read, 1))
    return _noting(sound, TRUNCATED if sound.is_cut else None)


def _holds_audio(rest: Tail) -> bool:
    with suppress(*FAULTS):
        return (found := _following(rest)) is not None and DAMAGED not in found[0].repairs
    return False


def _noting(reader: Any, problem: str | None) -> Any:
    sentences = {
        TRUNCATED: "is cut short: its header promises more audio than it holds.",
        UNDERSTATED: f"is longer than its header says. All {reader.seconds:.2f} s are used.",
    }
    if problem is not None:
        reader.repairs.setdefault(problem, sentences[problem])
    return reader
