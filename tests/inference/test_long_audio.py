import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optimum_gaudi.inference.pipelines.ctc.stitching import Frames, Stitcher
from optimum_gaudi.inference.segmenters.windows import Windows

from ..helpers import TOKENS, frames_in
from .test_transcriber import load


def stitch(windows, blank):
    stitcher = Stitcher(blank)
    for window in windows:
        stitcher.add(*window)
    return stitcher.whole()


@given(st.integers(0, 90_000), st.integers(16_000, 30_000), st.integers(10, 40), st.integers(500, 70_000))
def test_windows_stitch_to_the_frames_of_one_pass(samples, width, hop_frames, block):
    audio = np.arange(samples, dtype=np.float32)
    segmenter, pieces = Windows(width, 320 * hop_frames, 320), np.split(audio, range(block, samples, block))
    windows = [window for piece in [*pieces, None] for window in segmenter.feed(piece)]
    assert all(min(samples, width - 320) <= len(window.samples) <= width for window in windows)
    heard = [(w.start // 320, w.samples[::320][: frames_in(len(w.samples))]) for w in windows]
    stitched = stitch([(first, Frames(ids, ids)) for first, ids in heard], blank=0)
    assert stitched.ids.tolist() == [320 * frame for frame in range(frames_in(samples))]


@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize("position", range(44, 56))
def test_a_letter_that_two_windows_place_differently_is_heard_once(position, shift):
    earlier, later = np.zeros(70, int), np.zeros(70, int)
    earlier[position], later[position + shift - 30] = 7, 7
    assert stitch([(0, Frames(earlier, earlier)), (30, Frames(later, later))], blank=0).ids.sum() == 7


@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_minute_with_a_tiny_tail_has_no_drift(checkpoint, batch_size):
    """The stand-in model hears an A wherever the audio has a click."""
    transcriber, clicks = load(checkpoint, batch_size=batch_size), np.arange(10, 3000, 37)

    def hear(input_values, **_):
        loud = input_values[:, ::320][:, : frames_in(input_values.shape[1])] > 1
        ids = torch.where(loud, TOKENS.index("A"), torch.where(loud.roll(3, 1), TOKENS.index("|"), 0))
        return {"logits": torch.eye(32)[ids]}

    transcriber._pipeline.runner._run = lambda _, inputs: hear(**inputs)
    audio = np.zeros(60 * 16_000 + 100, np.float32)
    audio[320 * clicks] = 1
    transcript = transcriber.transcribe(audio)
    assert [word.start for word in transcript.words] == pytest.approx(clicks * 0.02)
    assert transcript.duration == len(audio) / 16_000
    assert len({width for _, width in transcriber._pipeline.batcher.usage.shapes}) == 1


def test_long_and_short_clips_keep_their_order(checkpoint):
    transcriber = load(checkpoint, window_seconds=2)
    audio = [np.random.randn(samples) for samples in (9000, 100_000, 3000, 32_001)]
    assert transcriber(audio) == [transcriber(clip) for clip in audio]
