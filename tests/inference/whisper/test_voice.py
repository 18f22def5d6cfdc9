"""Silero's own weights on real recordings."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from optimum_gaudi.data.audio.waveforms import load
from optimum_gaudi.data.utterance import Utterance
from optimum_gaudi.inference.segmenters import vad

from ...helpers import assert_close


def audio_of(path):
    return load(Utterance("", str(path)), 16_000)


def is_speech(audio):
    detector = vad.VoiceDetector()
    return np.array([step.is_speech for piece in (audio, None) for step in detector.feed(piece)])


@pytest.mark.filterwarnings("ignore:.*torch.jit.load")
def test_probabilities_are_those_of_the_published_model_across_blocks(speech, monkeypatch):
    audio = audio_of(speech / "align/cold_corpus.flac")[: 150 * 512]
    published = torch.jit.load(Path(find_spec("silero_vad").origin).with_name("data") / "silero_vad.jit")
    expected = torch.cat([published(torch.from_numpy(step)[None], 16_000)[0] for step in audio.reshape(-1, 512)])
    monkeypatch.setattr(vad, "_MOST_GAIN", 1)
    detector, blocks = vad.VoiceDetector(), np.split(audio, [64 * 512, 128 * 512])
    actual = torch.tensor([probability for block in blocks for probability in detector.probabilities(block)])
    assert_close(actual, expected.detach())
    assert actual.min() < 0.1 < 0.9 < actual.max()


def test_noise_and_silence_hold_no_speech(speech):
    assert not any(is_speech(audio_of(path)).any() for path in (speech / "noise").iterdir())
    assert not is_speech(np.zeros(99_999, np.float32)).any()


def test_speech_60_db_down_is_found_also_after_a_loud_speaker(speech):
    loud = audio_of(speech / "align/cold_corpus3.flac")[: 700 * 512]
    first, _, second = np.split(is_speech(np.concatenate([loud, loud[: 64 * 512] * 0, loud / 1000])), [700, 764])
    assert first.mean() > 0.6 and (first & second).sum() > 0.95 * first.sum()


def test_the_package_is_not_imported_so_torch_keeps_its_threads():
    script = """
import sys, torch
torch.set_num_threads(3)
from optimum_gaudi.models.silero import silero
silero()(torch.zeros(2, 576), None)
assert torch.get_num_threads() == 3 and "silero_vad" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
