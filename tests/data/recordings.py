"""Encoded audio in which every moment can be told from every other, and an oracle for where it was heard."""

import io
from fractions import Fraction

import av
import numpy as np

from optimum_gaudi.data.audio.waveforms import load
from optimum_gaudi.data.utterance import Utterance

RATE = 16_000
CODECS = {
    "wav": "pcm_s16le",
    "aiff": "pcm_s16be",
    "flac": "flac",
    "mp3": "libmp3lame",
    "ogg": "libopus",
    "ipod": "aac",
    "mp4": "aac",
    "adts": "aac",
    "webm": "libopus",
    "matroska": "flac",
    "mpegts": "aac",
    "asf": "wmav2",
    "avi": "libmp3lame",
    "flv": "aac",
}


def glide(seconds, rate=RATE, since=0):
    """Its pitch tells the time: 300 Hz, and 200 more each second."""
    time = since + np.arange(round(seconds * rate)) / rate
    return 0.4 * np.sin(2 * np.pi * (300 + 100 * time) * time)


def time_heard(waveform, at):
    """The second of the glide that sounds at the second `at`, or None for silence."""
    piece = waveform[round((at - 0.05) * RATE) : round((at + 0.05) * RATE)]
    if len(piece) < RATE // 10 or piece.std() < 0.02:
        return None
    return (np.abs(np.fft.rfft(piece * np.hanning(len(piece)), RATE)).argmax() - 300) / 200


def encoded(kind, *pieces, rate=RATE, codec=None, video=False, tracks=1, **options):
    """Each piece is the second at which it is played and its samples. With several tracks the last is the default."""
    file = io.BytesIO()
    with av.open(file, "w", format=kind, options=options) as container:
        picture = container.add_stream("mpeg4", rate=1, width=32, height=32) if video else None
        streams = [container.add_stream(codec or CODECS[kind], rate=rate, layout="mono") for _ in range(tracks)]
        for stream in streams:
            stream.bit_rate, stream.disposition = 48_000, int(stream is streams[-1])
        packets = picture.encode(av.VideoFrame(32, 32, "yuv420p")) + picture.encode(None) if video else []
        for stream in streams:
            for start, samples in pieces:
                samples = (samples * (stream is streams[-1])).astype("float32")
                frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
                frame.sample_rate, frame.pts, frame.time_base = rate, round(start * rate), Fraction(1, rate)
                packets += stream.encode(frame)
            packets += stream.encode(None)
        container.mux(packets)
    return file.getvalue()


def clean(kind, seconds=3, since=0, rate=RATE, **options):
    return encoded(kind, (0, glide(seconds, rate, since)), rate=rate, **options)


def hear(folder, content, **fields):
    """The samples, and the clip with its repairs."""
    (folder / "recording").write_bytes(content)
    clip = Utterance("recording", str(folder / "recording"), **fields)
    return load(clip, RATE), clip


def packet_spans(content):
    with av.open(io.BytesIO(content)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(audio=0) if packet.size]


def overwritten(content, position, count, byte=b"\xff"):
    return content[:position] + byte * count + content[position + count :]
