"""Speed, rooms and noise: what they do to a clip, and what they must leave alone."""

import shutil

import numpy as np
import pytest
import scipy.signal
import soundfile

import optimum_gaudi
from optimum_gaudi.data.augmentation import Augmentation, recordings_in
from optimum_gaudi.data.batching.loading import SpeechDataset
from optimum_gaudi.errors import UsageError

from ..helpers import assert_close, frames_in, tones, weights, write_corpus
from ..whisper import write_whisper

RATE = 16_000
CLIP = tones("abcd" * 2).astype(np.float32)
DRAWS = np.linspace(0, 1, 60, endpoint=False)


def write_surroundings(folder):
    """The flags for a hum and a room, beside a list and a broken file."""
    for name, samples in {"noise": np.sin(np.arange(5000) * 2.0) / 9, "rir": [0, 0.1, 0.8, 0, -0.4, 0.2]}.items():
        (folder / name).mkdir()
        soundfile.write(folder / name / "a.wav", samples, RATE, "FLOAT")
        (folder / name / "broken.wav").write_text("no audio")
        (folder / name / "metadata.csv").write_text("file_name\nmissing.wav\n")
    return {"speed_factors": [0.8, 1, 1.25], "noise_dir": folder / "noise", "rir_dir": folder / "rir"}


def outcomes(speeds=(), noises=(), rooms=()):
    augment = Augmentation(speeds, np.ones((1, len(speeds)), bool), noises, (5, 15), rooms)
    results = [augment(CLIP, RATE, 0, draw)[0] for draw in DRAWS]
    assert {each.dtype for each in results} == {np.dtype(np.float32)}
    return [each for each in results if not np.array_equal(each, CLIP)]


def test_speed_changes_length_and_pitch():
    changed = outcomes(speeds=[0.8, 1, 1.25])
    pitches = {len(each): np.abs(np.fft.rfft(each[:1200], RATE)).argmax() for each in changed}
    assert pitches == {16_000: pytest.approx(640, abs=2), 10_240: pytest.approx(1000, abs=2)} and 30 < len(changed) < 50


def test_noise_has_the_level_asked_for(tmp_path, caplog):
    changed = outcomes(noises=recordings_in(write_surroundings(tmp_path)["noise_dir"], "--noise_dir"))
    levels = [20 * np.log10(np.linalg.norm(CLIP) / np.linalg.norm(each - CLIP)) for each in changed]
    assert 20 < len(levels) < 40 and 5 <= min(levels) < 7 and 13 < max(levels) <= 15 and "broken.wav" in caplog.text


def test_a_room_is_a_convolution_without_delay_or_gain(tmp_path):
    changed = outcomes(rooms=recordings_in(write_surroundings(tmp_path)["rir_dir"], "--rir_dir"))
    expected = scipy.signal.convolve(CLIP, [0, 0.1, 0.8, 0, -0.4, 0.2])[2:][: len(CLIP)]
    assert 20 < len(changed) < 40
    np.testing.assert_allclose(changed[0], expected * np.linalg.norm(CLIP) / np.linalg.norm(expected), atol=1e-5)


def train(model, data, output, **flags):
    flags = {"device": "cpu", "bf16": False, "per_device_train_batch_size": 2, "report_to": "none"} | flags
    return optimum_gaudi.finetune(model, data, output, **{"max_steps": 8, "max_graphs": 2} | flags)


@pytest.fixture
def rows(monkeypatch):
    """Those that are loaded, each with its dataset."""
    seen, get = [], SpeechDataset.__getitem__
    monkeypatch.setattr(SpeechDataset, "__getitem__", lambda *args: seen.append((args[0], get(*args))) or seen[-1][1])
    return seen


def test_labels_stay_alignable_and_evaluation_stays_clean(checkpoint, tmp_path, rows):
    data = write_corpus(tmp_path / "data", ["abcd"] * 5, test_clips=1)
    manifest = (data / "metadata.csv").read_text()
    (data / "metadata.csv").write_text(manifest.replace("00.wav,abcd", "00.wav," + "ab" * 9))  # In 19 frames.
    results = train(checkpoint, data, tmp_path / "out", max_steps=24, **write_surroundings(tmp_path))
    lengths = {}
    for dataset, row in rows:
        assert row.slot.clip < 0 or frames_in(row.samples) >= len(row.labels)
        lengths.setdefault((len(dataset), row.slot.clip), set()).add(row.samples)
    assert (lengths[4, 0], lengths[4, 1], lengths[1, 0]) == ({8000, 6400}, {8000, 6400, 5120}, {6400})
    assert results["nonfinite_steps"] == 0 and rows[-1][0].augmentation is None


def test_whisper_keeps_its_window_and_its_timestamps(tmp_path, rows):
    data = write_corpus(tmp_path / "data", ["abcd", "abcd abcd"] * 3, test_clips=0)
    train(write_whisper(tmp_path / "model"), data, tmp_path / "out", language="en", speed_factors=[0.8])
    kinds = {
        (max(row.labels) > 266, dataset.lengths[row.slot.clip], row.samples) for dataset, row in rows if row.labels
    }
    assert (False, 6400, 8000) in kinds and any(timed for timed, *_ in kinds)
    assert all(after == before for timed, before, after in kinds if timed or before > 12_800)


def test_resuming_is_exact_with_any_number_of_workers(checkpoint, corpus, tmp_path):
    flags = write_surroundings(tmp_path) | {"max_steps": 10, "save_steps": 3, "do_train": True, "learning_rate": 1e-2}
    train(checkpoint, corpus, tmp_path / "whole", **flags)
    shutil.copytree(tmp_path / "whole/checkpoint-3", tmp_path / "resumed/checkpoint-3")
    flags["resume_from_checkpoint"] = tmp_path / "resumed/checkpoint-3"
    with pytest.raises(UsageError, match="--rir_dir was 1 files"):
        train(checkpoint, corpus, tmp_path / "resumed", **flags | {"rir_dir": None})
    train(checkpoint, corpus, tmp_path / "resumed", dataloader_num_workers=2, **flags)
    assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"), 0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"speed_factors": [90, 110]}, "from 0.5 to 2"),
        ({"noise_snr": [0, 5]}, "Add that"),
        ({"noise_snr": [5], "noise_dir": "."}, "the lowest and the highest"),
        ({"rir_dir": "nowhere"}, "--rir_dir nowhere is not a folder"),
    ],
)
def test_mistakes(checkpoint, corpus, tmp_path, flags, cause):
    with pytest.raises(UsageError, match=cause):
        train(checkpoint, corpus, tmp_path, **flags)
