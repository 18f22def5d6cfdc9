import io
import tracemalloc

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Wav2Vec2FeatureExtractor

from optimum_gaudi.data.audio.decoders import is_audio
from optimum_gaudi.data.audio.waveforms import ArrayClip, load, sample_count
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.errors import UsageError
from optimum_gaudi.models.frontend import normalize


def sine(rate):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


def read(path, **fields):
    return load(Utterance("clip", str(path), **fields), 16_000)


def encode(path, audio, codec, rate=48_000, layout="mono", format=None, options=None, video=False, **codec_options):
    with av.open(str(path), "w", format=format, options=options or {}) as container:
        picture = container.add_stream("mpeg4", rate=1, width=32, height=32) if video else None
        stream = container.add_stream(codec, rate=rate, layout=layout, options=codec_options)
        frame = av.AudioFrame.from_ndarray(audio.astype("float32").reshape(1, -1), format="flt", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))
        if picture:
            container.mux(picture.encode(av.VideoFrame(32, 32, "yuv420p")) + picture.encode(None))
    return path


def sweep(rate, seconds=6):
    time = np.arange(seconds * rate) / rate
    return 0.4 * np.sin(2 * np.pi * (100 + 30 * time) * time)


def assert_is_the_sine(waveform, tolerance=1e-3):
    assert waveform.dtype == np.float32
    np.testing.assert_allclose(waveform[200:-200], sine(16_000)[200:-200], atol=tolerance)


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
def test_a_file_is_resampled_and_mixed_down(tmp_path, rate):
    soundfile.write(tmp_path / "a.flac", np.stack([2 * sine(rate), np.zeros(rate)], axis=1), rate)
    assert_is_the_sine(read(tmp_path / "a.flac"))


@pytest.mark.parametrize(
    "form",
    [
        lambda x: np.stack([x, x], 0),
        lambda x: np.stack([x, x], 1),
        lambda x: (x * 2**15).astype(np.int16),
        lambda x: (x * 2**7 + 128.5).astype(np.uint8),
        lambda x: torch.tensor(x).bfloat16()[None],
        list,
    ],
)
def test_arrays_in_every_usual_form(form):
    assert_is_the_sine(load(ArrayClip.from_array("clip", form(sine(8000)), 8000), 16_000), 1e-2)


@given(st.integers(0, 30_000), st.sampled_from([8000, 11_025, 16_000, 22_050, 44_100, 48_000]))
def test_the_planned_length_always_holds_the_decoded_clip(samples, rate):
    clip = ArrayClip.from_array("clip", np.zeros(samples), rate)
    assert 0 <= sample_count(clip, 16_000) - len(load(clip, 16_000)) <= 1


def test_normalising_equals_the_feature_extractor():
    waveform = (1e-3 * np.random.randn(3000) + 0.2).astype(np.float32)
    expected = Wav2Vec2FeatureExtractor()(waveform, sampling_rate=16_000).input_values[0]
    np.testing.assert_allclose(normalize(waveform), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("array", "message"),
    [(np.zeros((40, 16_000)), "as a list"), (np.zeros((2, 2, 9)), "not audio"), (np.array([np.nan]), "NaN")],
)
def test_arrays_that_are_not_one_clip_are_refused(array, message):
    with pytest.raises(UsageError, match=message):
        load(ArrayClip.from_array("clip", array, 16_000), 16_000)


@pytest.mark.parametrize(
    ("format", "subtype"),
    [("WAV", "PCM_U8"), ("WAV", "ULAW"), ("AIFF", "PCM_24"), ("NIST", "PCM_16"), ("OGG", "VORBIS"), ("MP3", None)],
)
def test_content_decides_the_format_and_blocks_join_without_a_seam(tmp_path, format, subtype):
    soundfile.write(tmp_path / "misnamed.raw", sweep(32_000), 32_000, subtype, format=format)
    with soundfile.SoundFile(io.BytesIO((tmp_path / "misnamed.raw").read_bytes())) as file:
        in_one_piece = soxr.resample(file.read(dtype="float32"), 32_000, 16_000)
    np.testing.assert_allclose(read(tmp_path / "misnamed.raw"), in_one_piece, atol=1e-5)
    segment = read(tmp_path / "misnamed.raw", offset=3.0, stated_duration=1.0)
    np.testing.assert_allclose(segment[200:], in_one_piece[48_200:64_000], atol=1e-3)


@pytest.mark.parametrize(
    ("codec", "container"),
    [
        ("aac", {"format": "ipod"}),
        ("aac", {"format": "mp4", "video": True}),
        ("libopus", {"format": "webm"}),
        ("libopus", {"format": "webm", "options": {"live": "1"}}),
    ],
    ids=str,
)
def test_m4a_webm_and_video_are_decoded_whole_or_from_an_offset(tmp_path, codec, container):
    path = encode(tmp_path / "a.wav", sweep(48_000), codec, **container)
    assert Utterance("a", str(path)).duration == pytest.approx(6, abs=0.05)
    assert np.std(read(path)[:94_000] - sweep(16_000)[:94_000]) < 0.02  # One sample of delay would give 0.03.
    segment = read(path, offset=3.0, stated_duration=1.0)
    assert len(segment) == 16_000
    assert abs(np.correlate(read(path), segment).argmax() - 48_000) <= 16  # WebM counts in milliseconds.


def test_only_audio_passes_for_audio_whatever_it_is_called(tmp_path):
    noise, text = np.random.default_rng(0), "file_name,text\n" + "a.wav,so it goes\n" * 300
    others = [noise.bytes(size) for size in (1, 100, 10_000, 2_000_000)] + [b"\x89PNG\r\n\x1a\n" + bytes(99)]
    others += [noise.normal(size=99_999).astype("float32").tobytes(), b"", text.encode(), text.encode("utf-16")]
    for content in others:
        (tmp_path / "other.mp3").write_bytes(content)
        assert not is_audio(str(tmp_path / "other.mp3"))
    for codec, format in (("aac", "ipod"), ("libmp3lame", "mp3"), ("libopus", "ogg"), ("pcm_s16le", "wav")):
        assert is_audio(str(encode(tmp_path / "a.dat", sine(48_000), codec, format=format)))


def test_a_playlist_is_not_followed(tmp_path):
    soundfile.write(tmp_path / "other.wav", sine(16_000), 16_000)
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(UsageError, match="Cannot decode"):
        read(tmp_path / "a.mp4")


@pytest.mark.parametrize("starts_loud", [False, True])
def test_an_mp3_of_varying_bit_rate_without_a_length_tag_has_its_true_length(tmp_path, starts_loud):
    quiet, loud = np.zeros(4 * 48_000), np.random.uniform(-0.5, 0.5, 2 * 48_000)
    audio = np.concatenate([loud, quiet] if starts_loud else [quiet, loud])
    path = encode(tmp_path / "a.mp3", audio, "libmp3lame", options={"write_xing": "0"}, abr="1", b="192000")
    assert abs(soundfile.info(path).duration - 6) > 1
    assert Utterance("a", str(path)).duration == pytest.approx(6, abs=0.06) == len(read(path)) / 16_000


def test_a_channel_can_be_chosen(tmp_path):
    stereo = np.stack([np.zeros(8000), sine(8000)], axis=1)
    soundfile.write(tmp_path / "a.wav", stereo, 8000)
    assert_is_the_sine(read(tmp_path / "a.wav", channel=1))
    assert_is_the_sine(load(ArrayClip.from_array("clip", stereo, 8000, channel=1), 16_000))
    with pytest.raises(UsageError, match=r"no channel 2\. Choose one from 0 to 1"):
        read(tmp_path / "a.wav", channel=2)


@pytest.mark.parametrize(
    ("rate", "channels", "message"), [(1, 1, "sampling rate 1"), (800_000, 1, "768000 Hz"), (8000, 65, "65 channels")]
)
def test_the_limits_are_refused_from_the_header(tmp_path, rate, channels, message):
    soundfile.write(tmp_path / "a.wav", np.zeros((10, channels)), rate)
    with pytest.raises(UsageError, match=message):
        Utterance("a", str(tmp_path / "a.wav")).duration  # noqa: B018


def test_a_header_that_claims_days_allocates_nothing_large(tmp_path):
    soundfile.write(tmp_path / "a.flac", sine(16_000), 16_000)
    data = bytearray((tmp_path / "a.flac").read_bytes())
    data[21] |= 0x0F  # The top bits of the sample count.
    (tmp_path / "a.flac").write_bytes(data)
    tracemalloc.start()
    try:
        assert Utterance("a", str(tmp_path / "a.flac")).duration > 40 * 86_400
        assert len(read(tmp_path / "a.flac")) == 16_000
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()
