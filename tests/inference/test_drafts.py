"""Turns and deltas of live audio, without a model."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from optimum_gaudi.inference.drafts import Drafts
from optimum_gaudi.inference.segmenters.turns import Detection, Piece, Turns
from optimum_gaudi.inference.transcript import Transcript, Word

SAID = "the cat and the cat and the dog sat on on the mat for a very very long time".split()  # noqa: SIM905


def heard(start, end, jitter=0.0, timed=True):
    """Each word takes 0.4 s. One that the window cuts is garbled."""
    spans = [(text, 0.4 * n, 0.4 * n + 0.35) for n, text in enumerate(SAID) if start < 0.4 * n + 0.35 and 0.4 * n < end]
    words = [
        Word(x if start <= a and b <= end else "zq", max(a - start + jitter, 0), min(b, end) - start + jitter, 1)
        for x, a, b in spans
    ]
    return Transcript(" ".join(word.word for word in words), end - start, tuple(words) * timed)


@given(st.lists(st.tuples(st.floats(0.3, 2.5), st.floats(-0.15, 0.15)), max_size=12), st.booleans())
def test_deltas_tell_each_word_once_whenever_the_drafts_come(steps, is_timed):
    drafts, now, text = Drafts(0), 0, ""
    for seconds, jitter in steps:
        if (now := now + seconds) < 7.2:
            start, end = drafts.window(now)
            text += drafts.tell(heard(start, end, jitter), start, False)
            assert " ".join(SAID).startswith(text) and len(text.split()) >= (now - 1.1) / 0.4
    assert text + drafts.rest(heard(0, 7.6, timed=is_timed), 0) == " ".join(SAID)


def test_a_script_without_spaces_gets_none():
    drafts = Drafts(0)
    assert (
        drafts.tell(Transcript("今天天气很好", 3.0), 0, False) + drafts.rest(Transcript("今天天气很好。我们走", 5.0), 0)
        == "今天天气很好。我们走"
    )


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 150)), max_size=12), st.integers(100, 9000), st.booleans())
def test_all_speech_is_in_one_piece_of_bounded_length_whatever_the_frames(runs, size, detects):
    flags = np.repeat(*np.array([(False, 1), *runs]).T).astype(bool)
    audio = np.arange(512 * len(flags), dtype=np.float32)

    def pieces(size):
        turns, found = Turns(64_000, True), []
        turns.detection = Detection() if detects else None
        for first in range(0, len(audio), size):
            steps = (turns.add(audio[first : first + size])[::512] // 512).astype(int)
            found += turns.judge(flags[steps].astype(float).tolist())
        return [each for each in [*found, turns.commit()] if isinstance(each, Piece) and each.has_speech]

    found = pieces(size)
    samples = np.concatenate([[], *(piece.samples for piece in found)])
    assert [(x.start, len(x.samples)) for x in found] == [(x.start, len(x.samples)) for x in pieces(len(audio))]
    assert all(len(x.samples) <= 64_000 and x.samples[0] == x.start for x in found) and (np.diff(samples) > 0).all()
    speech = np.flatnonzero(np.convolve(flags, np.ones(3), "valid") == 3) if len(flags) > 2 else []
    assert np.isin(512 * np.array(speech), samples).all()
