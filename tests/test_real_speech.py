"""Published checkpoints on real recordings."""

import jiwer
import pytest
import soundfile
import soxr
import torch
from transformers import AutoFeatureExtractor, Wav2Vec2ForCTC, WhisperForConditionalGeneration

from optimum_gaudi import Transcriber, adapt_model, evaluate
from optimum_gaudi.backends import select_backend
from optimum_gaudi.data.corpora.corpus import Corpus, ReadOptions
from optimum_gaudi.models.frontend import normalize

from .helpers import REAL_MODEL, read_all, stock_transcripts

pytestmark = pytest.mark.slow

REAL_WHISPER = "openai/whisper-tiny"


def clips(folder, split=None):
    utterances = Corpus.open(folder, ReadOptions()).select(split)
    return [utterance.audio for utterance in utterances], [utterance.text for utterance in utterances]


@pytest.fixture(scope="module")
def librispeech(speech):
    paths, said = clips(speech / "librispeech")
    return paths, said, stock_transcripts(REAL_MODEL, read_all(paths))


def test_batches_give_stocks_transcripts_in_fp32(librispeech):
    paths, _, expected = librispeech
    assert len(expected) == 60
    assert Transcriber.from_pretrained(REAL_MODEL, device="cpu", dtype="float32", batch_size=8)(paths) == expected


@pytest.mark.skipif(not select_backend("cpu").has_native_bf16(), reason="emulated bf16 would take 20 minutes")
def test_bf16_keeps_stocks_wer(librispeech):
    paths, said, expected = librispeech
    lowered = Transcriber.from_pretrained(REAL_MODEL, device="cpu", dtype="bfloat16")(paths)
    print(f"WER: fp32 {jiwer.wer(said, expected):.2%}, bf16 {jiwer.wer(said, lowered):.2%}")
    assert jiwer.wer(said, lowered) == pytest.approx(jiwer.wer(said, expected), abs=0.005)


def test_logits_of_padded_telephone_audio_equal_stocks(speech):
    stock, ours = Wav2Vec2ForCTC.from_pretrained(REAL_MODEL), adapt_model(Wav2Vec2ForCTC.from_pretrained(REAL_MODEL))
    for path in sorted((speech / "digits" / "recordings").iterdir())[::300]:
        clip = torch.tensor(normalize(soxr.resample(*soundfile.read(path, dtype="float32"), 16_000)))[None]
        padded = torch.nn.functional.pad(clip, (0, 16_000))
        with torch.no_grad():
            expected = stock(clip).logits
            logits = ours(padded, (torch.arange(padded.shape[1]) < clip.shape[1])[None]).logits
        torch.testing.assert_close(logits[:, : expected.shape[1]], expected, atol=2e-3, rtol=0)


def test_every_real_format_and_layout_is_scored(speech):
    formats, transcriber = speech / "formats", Transcriber.from_pretrained(REAL_MODEL, device="cpu")
    for name, options, count, worst_wer in (
        ("audio", {}, 12, 0.6),
        ("common_voice", {}, 50, 0.4),
        ("nemo", {"audio_root": str(formats / "nemo")}, 5, 0.1),
    ):
        result = evaluate(transcriber, formats / name, **options)
        print(name, result["wer"])
        assert (result["clips"], result["failed"]) == (count, []) and result["wer"] < worst_wer
    with pytest.raises(ValueError, match=r"lbi-1272-135031-0000 is a shell command \(sox"):
        evaluate(transcriber, formats / "kaldi")


@pytest.mark.long
def test_whispers_batched_tokens_are_stocks_on_each_clip_alone(speech):
    stock, extractor = (
        WhisperForConditionalGeneration.from_pretrained(REAL_WHISPER),
        AutoFeatureExtractor.from_pretrained(REAL_WHISPER),
    )
    ours = adapt_model(WhisperForConditionalGeneration.from_pretrained(REAL_WHISPER))
    features = extractor(
        read_all(clips(speech / "librispeech")[0]), sampling_rate=16_000, return_tensors="pt"
    ).input_features
    rows = [row[row != 50257].tolist() for batch in features.split(12) for row in ours.generate(batch)]
    assert len(rows) == 60 and ours.static_decoder.counts.steps > 0
    assert rows == [stock.generate(clip[None])[0].tolist() for clip in features]
