"""facebook/wav2vec2-base-960h on real recordings."""

import json
import subprocess
import sys

import jiwer
import pytest
import soundfile
import soxr
import torch
from transformers import Wav2Vec2ForCTC

from optimum_gaudi import Transcriber, adapt_model
from optimum_gaudi.cli import main
from optimum_gaudi.data.audio import normalize
from optimum_gaudi.data.corpus import Corpus, ReadOptions

from .helpers import REAL_MODEL, finetune, read_all, stock_transcripts
from .simulator import run_on_card

pytestmark = pytest.mark.slow

DIGITS_RECIPE = {"max_steps": 200, "per_device_train_batch_size": 8, "learning_rate": 1e-4, "warmup_steps": 20}

STOCK_ONLY = """
import json, sys, soundfile, soxr, torch
sys.modules["optimum_gaudi"] = None
from transformers import AutoModelForCTC, AutoProcessor
model, processor = AutoModelForCTC.from_pretrained(sys.argv[1]), AutoProcessor.from_pretrained(sys.argv[1])
texts = []
for path in sys.argv[2:]:
    audio = soxr.resample(*soundfile.read(path, dtype="float32"), 16000)
    with torch.no_grad():
        logits = model(**processor(audio=audio, sampling_rate=16000, return_tensors="pt")).logits
    texts.append(processor.decode(logits[0].argmax(-1)))
print(json.dumps(texts))
"""


def clips(folder, split=None):
    utterances = Corpus.open(folder, ReadOptions()).select(split)
    return [utterance.audio for utterance in utterances], [utterance.text for utterance in utterances]


def test_batches_give_stocks_transcripts_in_fp32_and_its_wer_in_bf16(speech):
    paths, said = clips(speech / "librispeech")
    expected = stock_transcripts(REAL_MODEL, read_all(paths))
    assert len(expected) == 60
    assert Transcriber.from_pretrained(REAL_MODEL, device="cpu", dtype="float32", batch_size=8)(paths) == expected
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


def test_finetuning_on_digits_and_reading_the_result_on_stock_and_the_simulated_card(speech, tmp_path, capsys):
    assert main(["evaluate", str(speech / "digits"), "--model", REAL_MODEL, "--json", "--device", "cpu"]) == 0
    assert json.loads(capsys.readouterr().out)["wer"] > 0.7
    flags = DIGITS_RECIPE | {"mask_time_prob": 0, "max_graphs": 8, "save_strategy": "no"}
    results = finetune(REAL_MODEL, speech / "digits", tmp_path, **flags)
    assert results["eval_wer"] < 0.08

    paths, said = clips(speech / "digits", "test")
    stock = subprocess.run([sys.executable, "-c", STOCK_ONLY, tmp_path, *paths], check=True, stdout=subprocess.PIPE)
    expected = json.loads(stock.stdout)
    assert Transcriber.from_pretrained(tmp_path, device="cpu", dtype="float32")(paths) == expected
    assert results["eval_wer"] == jiwer.wer(said, expected)
    command = ["-m", "optimum_gaudi", "transcribe", *paths, "--model", tmp_path, "--dtype", "float32"]
    assert [line.split("\t")[1] for line in run_on_card(*command, mode="lazy").stdout.splitlines()] == expected
