import numpy as np
import pytest
import soundfile
import torch
from transformers import Wav2Vec2Model

from optimum_gaudi import Transcriber
from optimum_gaudi.errors import UsageError

from ..helpers import TOKENS, read_all, stock_model, stock_transcripts, write_checkpoint


def load(checkpoint, **options):
    return Transcriber.from_pretrained(checkpoint, **{"device": "cpu", "dtype": "float32"} | options)


@pytest.mark.parametrize("batch_size", [None, 1, 7])
def test_batched_transcripts_equal_stock_on_each_clip_in_input_order(checkpoint, corpus, batch_size):
    paths = sorted(corpus.glob("*.wav"))
    expected = stock_transcripts(checkpoint, read_all(paths))
    assert len(set(expected)) > 10
    assert load(checkpoint, batch_size=batch_size)(paths) == expected


def test_one_clip_in_any_form_gives_one_string(checkpoint, tmp_path):
    transcribe, audio = load(checkpoint), np.random.uniform(-1, 1, 8000).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", audio, 8000, "FLOAT")
    text = transcribe(tmp_path / "a.wav")
    assert isinstance(text, str)
    assert transcribe({"array": audio, "sampling_rate": 8000}) == text != transcribe(audio)
    for form in (audio, audio.tolist(), torch.tensor(audio), np.stack([audio, audio], 1)):
        assert transcribe(form, sampling_rate=8000) == text


def test_clips_shorter_than_a_frame_have_empty_transcripts(checkpoint):
    transcribe = load(checkpoint)
    assert transcribe([]) == []
    assert transcribe(np.random.randn(399)) == transcribe(np.zeros(0)) == ""
    assert [bool(text) for text in transcribe([np.random.randn(n) for n in (399, 9000, 0)])] == [False, True, False]


def test_repeats_merge_before_blanks_are_dropped(checkpoint):
    transcribe = load(checkpoint)
    frames = torch.tensor([TOKENS.index(token) for token in ["H", "H", "E", "L", "<pad>", "L", "O"]])
    transcribe.model.lm_head.register_forward_hook(lambda *_: torch.eye(len(TOKENS))[frames][None])
    assert transcribe(np.zeros(400 + 6 * 320)) == "HELLO"


def test_words_have_times_and_confidence(checkpoint):
    transcriber = load(checkpoint)
    frames = torch.tensor([TOKENS.index(token) for token in ["<pad>", "H", "H", "I", "|", "<pad>", "|", "A", "<pad>"]])
    chances = torch.tensor([0.9, 0.5, 0.8, 0.6, 0.9, 0.9, 0.9, 0.4, 0.9])[:, None]
    probabilities = torch.where(torch.eye(32)[frames].bool(), chances, (1 - chances) / 31)
    transcriber.model.lm_head.register_forward_hook(lambda *_: probabilities.log()[None])
    assert transcriber.transcribe(np.zeros(400 + 8 * 320)).words == (("HI", 0.02, 0.08, 0.7), ("A", 0.14, 0.16, 0.4))


def test_a_checkpoint_without_a_ctc_head_is_refused(tmp_path):
    stock_model(Wav2Vec2Model).save_pretrained(write_checkpoint(tmp_path))
    with pytest.raises(UsageError, match="lacks the weights lm_head"):
        load(tmp_path)
