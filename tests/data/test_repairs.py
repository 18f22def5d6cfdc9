"""Audio as recorders, editors and broken disks leave it."""

import io
import json
import struct
from functools import partial
from itertools import product

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_gaudi import Transcriber
from optimum_gaudi.cli import main
from optimum_gaudi.data.audio.decoders import AudioError
from optimum_gaudi.data.audio.waveforms import load
from optimum_gaudi.data.utterance import Utterance

from ..helpers import finetune, tones, write_corpus
from .recordings import CODECS, RATE, clean, encoded, glide, hear, overwritten, packet_spans, time_heard


def assert_heard(waveform, times, tolerance=0.03):
    """At each second that is a key, the glide's second that is its value."""
    assert {at: time_heard(waveform, at) for at in times} == pytest.approx(times, abs=tolerance)


def with_libsndfile(format, samples, subtype=None, rate=RATE, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format, **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", CODECS)
def test_a_clean_file_needs_no_repair_whole_or_in_segments(tmp_path, kind):
    waveform, clip = hear(tmp_path, clean(kind, 8))
    assert clip.repairs == {}
    assert len(waveform) / RATE == pytest.approx(8, abs=0.2)
    assert_heard(waveform, {0.5: 0.5, 7.5: 7.5}, 0.08)  # Some containers do not record the encoder's delay.
    segment, clip = hear(tmp_path, clean(kind, 8), offset=6.0, stated_duration=1.0)
    assert clip.repairs == {}
    assert_heard(segment, {0.1: time_heard(waveform, 6.1), 0.9: time_heard(waveform, 6.9)}, 0.006)


@pytest.mark.parametrize("kind", ["matroska", "mp4", "mpegts"])
def test_sound_that_starts_late_is_heard_late(tmp_path, kind):
    content = encoded(kind, (4, glide(4, since=4)), video=True)
    waveform, clip = hear(tmp_path, content)
    assert clip.duration == pytest.approx(8, abs=0.1)
    assert_heard(waveform, {2: None, 4.5: 4.5, 7.5: 7.5})
    assert_heard(hear(tmp_path, content, offset=3.0, stated_duration=2.0)[0], {0.5: None, 1.5: 4.5})


@pytest.mark.parametrize("kind", ["matroska", "mpegts", "flv"])
def test_a_gap_in_the_clock_is_silence(tmp_path, kind):
    source, file = av.open(io.BytesIO(clean(kind, 6))), io.BytesIO()
    with source, av.open(file, "w", format=kind) as copy:
        stream = copy.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.size and not 2 <= packet.pts * packet.time_base < 4:
                packet.stream = stream
                copy.mux(packet)
    waveform, clip = hear(tmp_path, file.getvalue())
    assert_heard(waveform, {1: 1, 3: None, 5: 5}, 0.08)
    assert list(clip.repairs) == ["with gaps"]


@pytest.mark.parametrize(
    ("kind", "second_rate"), [*product(["mp3", "ogg", "webm", "mpegts"], [RATE, 48_000]), ("adts", RATE)]
)
def test_joined_files_are_heard_in_turn(tmp_path, kind, second_rate):
    content = clean(kind) + clean(kind, since=3, rate=second_rate)
    waveform, clip = hear(tmp_path, content)
    assert len(waveform) / RATE == pytest.approx(6, abs=0.2)
    assert_heard(waveform, {1: 1, 3.5: 3.5, 5.5: 5.5}, 0.15 if kind in ("adts", "mpegts") else 0.03)
    assert clip.repairs or kind == "adts"  # Which has no header, so that two files are one.
    segment, _ = hear(tmp_path, content, offset=2.5, stated_duration=3.0)
    assert_heard(segment, {at: time_heard(waveform, 2.5 + at) for at in (0.2, 2.8)}, 0.01)


def test_a_chain_of_vorbis_files_with_other_code_books_is_heard_in_turn(tmp_path):
    content = with_libsndfile("OGG", glide(3)) + with_libsndfile("OGG", glide(3, since=3), compression_level=0.1)
    assert_heard(hear(tmp_path, content)[0], {1: 1, 3.5: 3.5, 5.5: 5.5})
    assert_heard(hear(tmp_path, content, offset=5.0, stated_duration=1.0)[0], {0.5: 5.5})


COVER = np.random.default_rng(0).bytes(100_000)
ID3V1, ID3V2 = b"TAG" + bytes(125), b"ID3\x03\0\0" + bytes([0, 6, 13, 32]) + COVER  # Its size, in digits of 7 bits.


@pytest.mark.parametrize("between", [b"", ID3V1, ID3V2, ID3V1 + ID3V2], ids=len)
@pytest.mark.parametrize("options", [{}, {"write_xing": "0"}], ids=str)
def test_what_follows_an_mp3_with_a_length_tag_is_heard(tmp_path, between, options):
    waveform, clip = hear(tmp_path, clean("mp3") + between + clean("mp3", since=3, id3v2_version="0", **options))
    assert_heard(waveform, {1: 1, 5.5: 5.5}, 0.08)
    assert list(clip.repairs) == ["joined from several files"]


def noisy(kind, rate=RATE):
    samples = glide(3, rate) + np.random.default_rng(0).normal(0, 0.05, 3 * rate)
    return encoded(kind, (0, samples), rate=rate) if kind in CODECS else with_libsndfile(kind, samples, rate=rate)


@pytest.mark.parametrize(
    ("first", "second", "rate"),
    [
        *(
            (kind, kind, RATE)
            for kind in ("wav", "aiff", "flac", "ipod", "matroska", "flv", "AU", "NIST", "W64", "CAF")
        ),
        *((kind, kind, 48_000) for kind in ("wav", "flac", "adts", "OGG")),
        *(("wav", "mp3", RATE), ("flac", "wav", RATE), ("ogg", "wav", RATE), ("OGG", "ogg", RATE)),
    ],
)
def test_joined_files_that_no_library_reads_whole_are_refused(tmp_path, first, second, rate):
    assert len(hear(tmp_path, noisy(first))[0]) == pytest.approx(3 * RATE, rel=0.03)
    with pytest.raises(AudioError, match=r"more follows, as when files are joined|a chain of files that differ"):
        hear(tmp_path, noisy(first) + noisy(second, rate))


@pytest.mark.parametrize(
    ("kind", "trailer"),
    [*product(["mp3", "wav"], [ID3V2]), ("flac", bytes(99_999)), ("ipod", b"\0\1\0\0free" + bytes(65_528))],
    ids=len,
)
def test_a_cover_picture_or_padding_at_the_end_is_not_taken_for_more_audio(tmp_path, kind, trailer):
    waveform, clip = hear(tmp_path, clean(kind) + trailer)
    assert (len(waveform), clip.repairs) == (3 * RATE, {})


@pytest.mark.parametrize("kind", ["mp3", "wav", "flac", "ogg"])
@pytest.mark.parametrize("tag", [b"TAG" + bytes(125), b"APETAGEX" + struct.pack("<IIII8x", 2000, 32, 0, 0)])
def test_a_tag_at_the_end_is_no_audio(tmp_path, kind, tag):
    waveform, clip = hear(tmp_path, clean(kind) + tag)
    assert (len(waveform), clip.repairs) == (3 * RATE, {})


@pytest.mark.parametrize("kind", ["ipod", "flac", "adts", "matroska"])
def test_damage_is_skipped_and_later_times_hold(tmp_path, kind):
    content = clean(kind, 6, codec="aac" if kind == "matroska" else None)
    spans = packet_spans(content)
    position, size = spans[len(spans) // 3]
    skipped = {"flac": 20, "adts": 7, "matroska": 4}.get(kind, 0)
    waveform, clip = hear(tmp_path, overwritten(content, position + skipped, 4 if kind == "flac" else size - skipped))
    intact, _ = hear(tmp_path, content)
    assert "damaged at" in clip.repairs["damaged"]
    assert len(waveform) == len(intact)
    assert_heard(waveform, {at: time_heard(intact, at) for at in (1, 3, 5.5)}, 0.006)


def test_a_lost_ogg_page_leaves_later_times_alone(tmp_path):
    content = clean("ogg", 8)
    waveform, clip = hear(tmp_path, overwritten(content, len(content) // 3, 4))
    assert "damaged" in clip.repairs
    assert_heard(waveform, {1: 1, 5.5: 5.5, 7.5: 7.5})


@pytest.mark.parametrize("gains", [(1, -1), (0.9, -1), (0, 1, -1)])
def test_channels_that_cancel_are_not_mixed(tmp_path, gains):
    waveform, clip = hear(tmp_path, with_libsndfile("WAV", glide(5)[:, None] * gains))
    assert abs(np.corrcoef(waveform, glide(5))[0, 1]) > 0.999
    assert waveform.std() > 0.25
    assert list(clip.repairs) == ["with channels that cancel"]


def test_opposite_channels_give_the_words_of_one_and_a_warning(checkpoint, caplog):
    transcriber, audio = Transcriber.from_pretrained(checkpoint, dtype="float32"), tones("abc dab")
    assert transcriber(np.stack([audio, -audio])) == transcriber(audio) != ""
    assert caplog.text.count("cancel each other") == 1


@pytest.mark.parametrize("stated", [0, 2 * RATE])
def test_a_wav_whose_recorder_died_is_read_to_its_end(tmp_path, stated):
    content = bytearray(with_libsndfile("WAV", glide(3)))
    content[4:8], content[40:44] = struct.pack("<I", stated + 36), struct.pack("<I", stated)
    waveform, clip = hear(tmp_path, bytes(content))
    np.testing.assert_allclose(waveform, glide(3), atol=1e-4)
    assert list(clip.repairs) == ["longer than their header says"]


def test_a_wav_from_a_pipe_or_with_chunks_at_its_end_needs_no_repair(tmp_path):
    content = with_libsndfile("WAV", glide(3))
    for variant in (overwritten(overwritten(content, 4, 4), 40, 4), content + b"LIST\x00\x40\0\0" + b"x" * 0x4000):
        waveform, clip = hear(tmp_path, variant)
        assert (len(waveform), clip.repairs) == (3 * RATE, {})


def test_a_flac_that_states_too_little_is_read_to_its_end(tmp_path):
    content = bytearray(with_libsndfile("FLAC", glide(3)))
    content[22:26] = struct.pack(">I", RATE)
    waveform, clip = hear(tmp_path, bytes(content))
    np.testing.assert_allclose(waveform, glide(3), atol=1e-4)
    assert list(clip.repairs) == ["longer than their header says"]


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "AU", "W64", "RF64", "NIST", "FLAC", "MP3", "ogg", "webm", "avi"])
def test_a_file_that_is_cut_is_named_as_truncated(tmp_path, kind):
    content = clean(kind, 6) if kind in CODECS else with_libsndfile(kind, glide(6))
    waveform, clip = hear(tmp_path, content[: len(content) * 2 // 3])
    assert list(clip.repairs) == ["truncated"]
    assert_heard(waveform, {1: 1}, 0.08)


def test_the_default_track_is_heard_and_the_others_are_named(tmp_path):
    waveform, clip = hear(tmp_path, clean("matroska", tracks=2))
    assert_heard(waveform, {1: 1})
    assert "Only number 2" in clip.repairs["with several audio tracks"]


@pytest.mark.parametrize("size", [1045, 12_000])
def test_check_names_a_truncated_clip_and_training_leaves_it_out(tmp_path, checkpoint, capsys, size):
    corpus = write_corpus(tmp_path / "corpus")
    (corpus / "clip02.wav").write_bytes((corpus / "clip02.wav").read_bytes()[:size])
    assert main(["check", str(corpus), "--json"]) == 1
    problems = json.loads(capsys.readouterr().out)["problems"]
    assert ("clip02", "truncated") in [(row["id"], row["problem"]) for row in problems]
    finetune(checkpoint, corpus, tmp_path / "run", max_steps=1)
    assert json.loads((tmp_path / "run/left_out.jsonl").read_text())["problem"] == "truncated"


def test_training_reports_what_only_decoding_shows(tmp_path, checkpoint, caplog):
    corpus, audio = write_corpus(tmp_path / "corpus"), tones("ab cd dab bad")
    flac = with_libsndfile("FLAC", audio)
    (corpus / "clip00.wav").write_bytes(flac[: len(flac) // 2])
    (corpus / "clip01.wav").write_bytes(with_libsndfile("WAV", np.stack([audio, -audio], 1)))
    finetune(checkpoint, corpus, tmp_path / "run", max_steps=9)
    assert json.loads((tmp_path / "run/left_out.jsonl").read_text())["id"] == "clip00"
    assert caplog.text.count("cancel each other") == 1


@pytest.mark.parametrize(("kind", "options"), [("mp3", {"write_xing": "0"}), ("adts", {})])
def test_segments_of_a_long_stream_cost_what_those_of_a_short_one_cost(tmp_path, monkeypatch, kind, options):
    """Counted in what the decoder is given, a packet being a fixed number of samples."""
    packets, open_container = [], av.open

    class Counting:
        def __init__(self, *args, **kwargs):
            self.container = open_container(*args, **kwargs)

        def __getattr__(self, name):
            return getattr(self.container, name)

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self.container.close()

        def demux(self, *args, **kwargs):
            return (packets.append(1) or packet for packet in self.container.demux(*args, **kwargs))

        def decode(self, *args):
            return (frame for packet in self.demux(*args) for frame in packet.decode())

    piece = clean(kind, 10, **{"id3v2_version": "0"} | options if kind == "mp3" else {})
    length, costs = len(hear(tmp_path, piece)[0]) / RATE, []
    monkeypatch.setattr(av, "open", Counting)
    monkeypatch.setattr("time.time_ns", lambda: 2**62)  # The files have been there for a while.
    for copies in (12, 540):
        (path := tmp_path / str(copies)).write_bytes(piece * copies)
        assert Utterance("a", str(path)).duration == pytest.approx(copies * length)
        packets.clear()
        for copy in np.linspace(0, copies - 1, 100).astype(int):
            segment = load(Utterance("a", str(path), offset=copy * length + 4, stated_duration=1.0), RATE)
            assert_heard(segment, {0.5: 4.5 - 0.067}, 0.01)  # Less the encoder's delay.
        costs.append(len(packets))
    assert 0 < costs[1] < 1.2 * costs[0]


SOURCES = {}
# These carry checksums, so any change to their audio can be detected.
CHECKED = ("flac", "ogg", "OGG")
# No library reads these beyond the first of several.
NEVER_JOINED = ("wav", "flac", "ipod", "matroska")
# These have no length to compare with.
ENDLESS = ("adts", "mpegts")


@pytest.mark.slow
@settings(max_examples=400)
@given(
    kind=st.sampled_from(["wav", "flac", "mp3", "ogg", "OGG", "ipod", "webm", "adts", "mpegts", "matroska"]),
    harm=st.sampled_from(["overwrite", "overwrite the header", "cut", "join", "cut and join", "drop"]),
    where=st.floats(0.1, 0.9),
    noise=st.binary(min_size=1, max_size=300),
)
def test_harmed_audio_is_heard_right_or_reported(tmp_path_factory, kind, harm, where, noise):
    if kind not in SOURCES:
        make = partial(clean, kind) if kind in CODECS else lambda *args, **at: with_libsndfile(kind, glide(*args, **at))
        SOURCES[kind] = make(4), make(2, since=4)
    (content, sequel), folder = SOURCES[kind], tmp_path_factory.getbasetemp()
    at, noise = (int(where * 100), noise[:4]) if "header" in harm else (int(where * len(content)), noise)
    harmed = {
        "cut": content[:at],
        "join": content + sequel,
        "cut and join": content[:at] + sequel,
        "drop": content[:at] + content[at + 8 * len(noise) :],
    }.get(harm, content[:at] + noise + content[at + len(noise) :])
    intact, _ = hear(folder, content)
    try:
        waveform, clip = hear(folder, harmed)
    except AudioError as error:
        assert harm != "join" or kind in NEVER_JOINED
        assert len(str(error).splitlines()) == 1
        return
    assert np.isfinite(waveform).all()
    assert len(waveform) <= clip.duration * RATE + 1
    if harm == "join":
        assert_heard(waveform, {2: 2, 5.5: 5.5}, 0.2)
    elif clip.repairs:
        if "header" not in harm and where > 0.6:
            assert_heard(waveform, {0.5: time_heard(intact, 0.5)})
    elif kind in CHECKED and "header" not in harm:
        np.testing.assert_allclose(waveform, intact, atol=1e-4)
    elif "header" not in harm and (harm == "overwrite" or kind not in ENDLESS):
        assert len(waveform) == pytest.approx(len(intact), abs=0.07 * RATE)
        times = [time_heard(waveform, at) == pytest.approx(time_heard(intact, at), abs=0.07) for at in (0.2, 2, 3.8)]
        assert sum(times) >= 2  # Changed bytes that still decode are other samples.
