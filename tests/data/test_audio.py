import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Wav2Vec2FeatureExtractor

from optimum_gaudi.data.audio import ArrayClip, normalize, read_audio, sample_count
from optimum_gaudi.errors import UsageError


def sine(rate):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)


def assert_is_the_sine(waveform, tolerance=1e-3):
    assert waveform.dtype == np.float32
    np.testing.assert_allclose(waveform[200:-200], sine(16_000)[200:-200], atol=tolerance)


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
def test_a_file_is_resampled_and_mixed_down(tmp_path, rate):
    soundfile.write(tmp_path / "a.flac", np.stack([2 * sine(rate), np.zeros(rate)], axis=1), rate)
    assert_is_the_sine(read_audio(tmp_path / "a.flac", 16_000))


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
    assert_is_the_sine(ArrayClip.from_array("clip", form(sine(8000)), 8000).load(16_000), 1e-2)


@given(st.integers(0, 30_000), st.sampled_from([8000, 11_025, 16_000, 22_050, 44_100, 48_000]))
def test_the_planned_length_always_holds_the_decoded_clip(samples, rate):
    clip = ArrayClip.from_array("clip", np.zeros(samples), rate)
    assert 0 <= sample_count(clip, 16_000) - len(clip.load(16_000)) <= 1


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
        ArrayClip.from_array("clip", array, 16_000).load(16_000)
