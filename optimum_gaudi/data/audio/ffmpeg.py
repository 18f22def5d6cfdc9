"""Decoding with PyAV, by the container's clock: what is missing or damaged becomes silence of its length."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import av
import numpy as np
from av.stream import Disposition

from .blocks import BLOCK, DAMAGED, GAPS, LOST, SYLLABLE_SECONDS, TRUNCATED, Block, Repairs, UnreadAudioError, silence
from .tails import Tail

# FFmpeg also opens playlists, which name other files and URLs. These hold their own audio.
_CONTAINERS = "mov,matroska,avi,asf,flv,mpeg,mpegts,aac,ac3,eac3,amr,ape,wv,mp3,ogg,wav,flac,caf,aiff,nistsphere"
# Frame after frame, with no clock and no index.
_BARE = ("mp3", "aac", "ac3", "eac3")
# FFmpeg stops where the header says that these end. Their index and tags may follow, of about this size.
_SIZED, _TRAILER_BYTES, _INDEX_BYTES_PER_PACKET = ("mov", "asf", "flv", "wav", "aiff", "caf", "ape", "wv"), 4096, 8
# In seconds.
_JITTER, _PRIMING, _SETTLING, _MARK_SPACING = 0.05, 0.1, 1.0, 2.0
_LONGEST_STEP_BACK, _LONGEST_GAP, _MOST_SILENCE = 0.5, 3600.0, 86_400.0
_LONGEST_OGG_PACKET, _RETRIES = 0.6, 100


class Track:
    """The audio track that a player would choose. Building one reads the packets' times, and decodes nothing."""

    def __init__(self, part: Tail, to_the_end: bool = False) -> None:
        """`to_the_end` ignores a WAV file's stated size."""
        self._part, self._options = part, {"ignore_length": "1"} if to_the_end else {}
        self._mark_times, self._mark_bytes, self._has_jumps = array("d"), array("q"), False
        self.repairs: Repairs = {}
        self.last_position = self.longest_packet = 0
        """Of the packets: the byte at which the last starts, and the most ticks that one lasts."""
        with self._open(part) as (container, stream):
            self._kind = container.format.name.partition(",")[0]
            self.rate, self.channels = stream.rate, stream.layout.nb_channels
            if (count := len(container.streams.audio)) > 1:
                number = [each.index for each in container.streams.audio].index(stream.index) + 1
                self.repairs["with several audio tracks"] = f"has {count} audio tracks. Only number {number} is used."
            first, self.stated_seconds = _seconds(stream.start_time, stream), _seconds(stream.duration, stream)
            self.has_length_tag = self._kind == "mp3" and first > 0  # Only that tag tells the encoder's delay.
            if self._kind == "matroska" and 0 < first < _PRIMING:  # FFmpeg may have passed over the first packet.
                with self._open(part) as again:
                    first = next((_seconds(packet.pts, stream) for packet in _packets(*again, {})), first)
            earliest = min(_seconds(each.start_time, each) for each in container.streams if _is_timed(each, stream))
            earliest = 0.0 if self._kind in ("mov", "matroska") else earliest
            if self._kind in ("mov", "matroska", "ogg"):
                first = max(first, 0.0)  # What lies before is the encoder's delay, which decoding drops.
            self._origin = earliest if _PRIMING <= first - earliest <= _LONGEST_GAP else first
            if self._kind == "mov" and stream.duration:
                self.seconds = self.stated_seconds + (first - self._origin)
            else:
                self.seconds = self._measure(container, stream)
        if self._kind in _SIZED and not to_the_end:
            self.refuse_what_is_unread()

    def blocks(self, start: float, repairs: Repairs) -> Iterator[Block]:
        """From the second `start` on. Damage that decoding meets there is added to `repairs`."""
        mark = bisect_right(self._mark_times, start - _SETTLING) - 1
        if mark > 0:
            with self._open(self._part.after(self._mark_bytes[mark]), self._kind) as (container, stream):
                time = self._mark_times[mark]
                yield from self._decode(self._timed(container, stream, {}, time), stream, time, start, repairs)
            return
        if start > _SETTLING and self._kind not in _BARE and not self._has_jumps:
            with self._open(self._part) as (container, stream):
                with suppress(av.FFmpegError):
                    container.seek(int((self._origin + start - _SETTLING) / stream.time_base), stream=stream)
                packets = self._timed(container, stream, {}, None)
                if (landed := next(packets, None)) and landed[0].pts is not None and landed[1] <= start:
                    yield from self._decode(chain([landed], packets), stream, None, start, repairs)
                    return
        with self._open(self._part) as (container, stream):
            yield from self._decode(self._timed(container, stream, repairs, 0.0), stream, 0.0, start, repairs)

    @contextmanager
    def _open(self, part: Tail, kind: str | None = None, **more: str) -> Iterator[tuple[Any, Any]]:
        options = {"format_whitelist": _CONTAINERS, **self._options, **more}
        try:
            with (
                part.open() as file,
                av.open(file, "r", kind, container_options=options, metadata_errors="ignore") as container,
            ):
                if not (streams := [each for each in container.streams.audio if each.codec_context is not None]):
                    raise OSError("it has no audio track")
                yield container, next((each for each in streams if Disposition.default in each.disposition), streams[0])
        except av.FFmpegError as error:
            raise OSError(error.strerror) from error

    def refuse_what_is_unread(self) -> None:
        """Raise if more follows the last packet of any track than an index, tags and cover pictures account for."""
        with self._open(self._part, ignore_editlist="1") as (container, stream):
            start = end = step = count = 0
            allowed = _TRAILER_BYTES + len(str(container.metadata))
            if self._kind == "mov" and stream.duration:  # It may be a long video, and its index says where it ends.
                count = sum(each.frames for each in container.streams)
                with suppress(av.FFmpegError):
                    container.seek(max(stream.duration - int(_SETTLING / stream.time_base), 0), stream=stream)
            for packet in _packets(container, list(container.streams), {}):
                count += 1
                if packet.pos is None or Disposition.attached_pic in packet.stream.disposition:
                    allowed += packet.size
                else:  # In ASF and Ogg, a packet has the position of the block that it shares with others.
                    step = max(step, packet.pos - start) if self._kind in ("asf", "ogg") and start else step
                    start, end = packet.pos, max(end, packet.pos + packet.size)
        if end and self._part.after(end).holds_more_than(allowed + step + _INDEX_BYTES_PER_PACKET * count):
            raise UnreadAudioError(self.seconds)

    def _measure(self, container: Any, stream: Any) -> float:
        is_bare, end, others_end = self._kind in _BARE, 0.0, [0.0]
        for packet, time, length in self._timed(container, stream, self.repairs, -self._origin * is_bare, others_end):
            is_late = time - end > _JITTER or length > _LONGEST_OGG_PACKET
            if self._kind == "ogg" and (is_late if self.last_position else self._skips_much(stream, packet)):
                self.repairs.setdefault(DAMAGED, _damage_at(end))
            end = max(end, time + length)
            self.last_position = packet.pos or self.last_position
            self.longest_packet = max(self.longest_packet, packet.duration or 0)
            if is_bare and packet.pos is not None and time >= _MARK_SPACING * len(self._mark_times):
                self._mark_times.append(time)
                self._mark_bytes.append(packet.pos)
        stated = _seconds(stream.frames, stream) if self._kind == "avi" else (container.duration or 0) / av.time_base
        if self._kind in ("matroska", "flv", "avi") and stated:
            reached = max(end + self._origin, others_end[0])
            if stated - reached > 2 * _PRIMING:
                self.repairs[TRUNCATED] = f"ends after {reached:.2f} s of the {stated:.2f} s in its header."
            elif self._kind != "avi" and len(container.streams) == 1 and abs(stated - end) < _PRIMING:
                return stated
        return round(end, 9)

    def _skips_much(self, stream: Any, first: Any) -> bool:
        """Whether more precedes the `first` packet than the headers, as when the page before it is lost."""
        headers = len(stream.codec_context.extradata or b"") + len(str(stream.metadata).encode()) + _TRAILER_BYTES // 8
        return len(stream.container.streams) == 1 and replace(self._part, end=first.pos or 0).holds_more_than(headers)

    def _timed(
        self, container: Any, stream: Any, repairs: Repairs, end: float | None, others_end: list[float] | None = None
    ) -> Iterator[tuple[Any, float, float]]:
        """Each packet, when it is played, and for how long. What came before ended at `end`, if that is known."""
        tick, shift, silence = float(stream.time_base), -self._origin, 0.0
        step_back = _JITTER if self._kind in ("ogg", "flac") else _LONGEST_STEP_BACK
        for packet in _packets(container, stream if others_end is None else list(container.streams), repairs):
            if packet.stream_index != stream.index:
                if others_end and packet.pts is not None:
                    others_end[0] = max(others_end[0], _seconds(packet.pts + (packet.duration or 0), packet))
                continue
            length, time = (packet.duration or 0) * tick, end or 0.0
            self._has_jumps |= self._kind == "ogg" and packet.has_sidedata("new_extradata")  # No seek gets past it.
            length *= length < _LONGEST_GAP  # Where a chain goes on, FFmpeg may give a negative one, wrapped around.
            if self._kind not in _BARE and packet.pts is not None:
                time = packet.pts * tick + shift
                if end is not None and not -step_back <= time - end <= _LONGEST_GAP:
                    # Another file follows, and FFmpeg would decode it by the header of the first.
                    if time < end and self._kind in ("flac", "matroska") and stream.codec_context.name != "opus":
                        raise UnreadAudioError(end)
                    repairs.setdefault("with a clock that jumps", f"has a clock that jumps at {end:.2f} s. It runs on.")
                    time, shift, self._has_jumps = end, shift + end - time, True
                if (silence := silence + max(time - (time if end is None else end), 0)) > _MOST_SILENCE:
                    raise OSError("its gaps add up to more than a day")
            yield packet, time, length
            end = time + length

    def _decode(
        self,
        packets: Iterator[tuple[Any, float, float]],
        stream: Any,
        position: float | None,
        start: float,
        repairs: Repairs,
    ) -> Iterator[Block]:
        """`position` is the time of the next sample, or None until a packet tells it."""
        codec, tick, is_bare = stream.codec_context, float(stream.time_base), self._kind in _BARE
        if is_exact := self._kind == "flac":  # Other codecs' strict modes refuse files that every player plays.
            codec.options = {"err_detect": "crccheck+explode"}
        batch, failure, has_begun, shift = _Batch(start), None, False, 0.0
        tolerance = 1e-4 if is_exact else _JITTER
        for packet, time, length in chain(packets, [(None, 0.0, 0.0)]):
            if self._kind == "ogg" and packet is not None and packet.has_sidedata("new_extradata"):
                codec = av.CodecContext.create(codec.name, "r")  # The old one would keep the last file's code books.
                codec.extradata = bytes(packet.get_sidedata("new_extradata"))
            if packet is not None and time + length < start - 2 * _SETTLING - _MARK_SPACING:
                position = time + length if is_bare else None
                continue
            try:
                frames = codec.decode(packet)
            except av.FFmpegError as error:
                frames, failure, tolerance = [], error, 1e-4
            is_corrupt = packet is not None and packet.is_corrupt and self._kind != "wav"  # Whose last one is short.
            if packet is not None and (is_corrupt or (failure and not frames)) and time + length > start:
                repairs.setdefault(DAMAGED, _damage_at(time))
            if packet is not None and packet.pts is not None:
                shift = time - packet.pts * tick
            for frame in frames:
                if self._kind in ("aac", "ogg") and frame.sample_rate != self.rate:  # FFmpeg times all by the first.
                    raise UnreadAudioError(time)
                if is_bare:
                    due = time if failure else position
                else:
                    due = position if frame.pts is None else frame.pts * tick + shift
                position = (time if due is None else due) if position is None else position
                if due is not None and abs(due - position) > tolerance:
                    if is_exact and due > start:
                        repairs.setdefault(DAMAGED, _damage_at(position))
                    elif has_begun and not failure and max(due, position) > start:
                        repairs.setdefault(GAPS, f"skips from {position:.2f} s to {due:.2f} s. Times hold.")
                    if due - max(position, start) > SYLLABLE_SECONDS and DAMAGED in repairs:
                        repairs.setdefault(LOST, f"lacks its audio from {position:.2f} s to {due:.2f} s.")
                    yield from batch.move(position, due, frame)
                    position = due
                yield from batch.add(position, frame)
                position += frame.samples / frame.sample_rate
                failure, has_begun, tolerance = None, True, 1e-4 if is_exact else _JITTER
        if failure and not has_begun and not start:
            raise failure
        yield from batch.flush()


class _Batch:
    """Gathers frames into blocks, without what lies before `start` or has been given out already."""

    def __init__(self, start: float) -> None:
        self._done, self._form, self._held, self._samples = start, None, list[Any](), 0

    def add(self, time: float, frame: Any) -> Iterator[Block]:
        if (form := (frame.sample_rate, frame.layout.name, frame.format.name)) != self._form:
            yield from self.flush()
            # Packed samples: PyAV mishandles planar frames of eight channels or more.
            self._form, self._converter = form, av.AudioResampler("flt", frame.layout, frame.sample_rate)  # type: ignore[assignment]
            self._rate, self._channels = frame.sample_rate, frame.layout.nb_channels
        skipped = max(round((self._done - time) * self._rate), 0)
        for piece in self._converter.resample(frame) if skipped < frame.samples else ():
            self._held.append(piece.to_ndarray().reshape(-1, self._channels)[skipped:])
            self._samples += len(self._held[-1])
        if self._samples >= BLOCK // 4:
            yield from self.flush()

    def move(self, position: float, due: float, frame: Any) -> Iterator[Block]:
        """The clock says `due` where the samples so far reach `position`."""
        yield from self.flush()
        self._done = max(self._done, position)
        yield from silence(due - self._done, frame.sample_rate, frame.layout.nb_channels)

    def flush(self) -> Iterator[Block]:
        if self._held:
            held, self._held, self._samples = self._held, [], 0
            yield Block(np.concatenate(held), self._rate)


def _packets(container: Any, streams: Any, repairs: Repairs) -> Iterator[Any]:
    failures = 0
    while failures < _RETRIES:
        try:
            for packet in container.demux(streams):
                if packet.size:
                    failures = 0
                    yield packet
            return
        except av.error.PatchWelcomeError:
            raise OSError("it is a chain of files that differ in their codec, rate or channels") from None
        except (av.FFmpegError, IndexError):  # The latter where a track appears that the header did not list.
            repairs.setdefault(DAMAGED, "is damaged. What cannot be read is skipped.")
            failures += 1


def _damage_at(time: float) -> str:
    return f"is damaged at {max(time, 0):.2f} s. What cannot be decoded becomes silence."


def _seconds(ticks: int | None, owner: Any) -> float:
    return float((ticks or 0) * (owner.time_base or 0))


def _is_timed(stream: Any, chosen: Any) -> bool:
    """Whether it starts the clock. A cover picture does not."""
    is_moving = stream.type in ("audio", "video") and Disposition.attached_pic not in stream.disposition
    return stream.index == chosen.index or (is_moving and stream.start_time is not None)
