"""One module and one row of the table are all that a new kind of model needs."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoTokenizer

from optimum_gaudi import Transcriber, adapt_model
from optimum_gaudi.cli import main
from optimum_gaudi.models.registry import PORTS
from optimum_gaudi.training.batches.padding import BatchPadder, cut_outputs

from ..helpers import assert_close, finetune, read_all, tones
from .filter_bank import PORT, BankConfig, FilterBankFrontend, stock_class

AutoConfig.register("bank", BankConfig)


@pytest.fixture(autouse=True)
def row_in_the_table(monkeypatch):
    monkeypatch.setitem(PORTS, "bank", PORT)


def features(waveform):
    return torch.from_numpy(FilterBankFrontend().features(waveform))


def test_it_is_checked_trained_transcribed_and_scored(checkpoint, corpus, tmp_path, capsys):
    start, trained = shutil.copytree(checkpoint, tmp_path / "start"), tmp_path / "trained"
    stock_class(BankConfig(pad_token_id=0)).save_pretrained(start)
    assert main(["check", str(corpus), f"--model={start}", "--json"]) == 0
    results = finetune(start, corpus, trained, max_steps=300, learning_rate=0.1, max_grad_norm=0)
    assert results["eval_wer"] == 0
    capsys.readouterr()
    assert main(["evaluate", str(corpus), f"--model={trained}", "--json", "--device=cpu", "--dtype=float32"]) == 0
    assert json.loads(capsys.readouterr().out)["wer"] == 0

    audio = [*read_all(sorted(corpus.glob("*.wav"))[:6]), np.concatenate([tones("abc d ")] * 9)]
    stock, tokenizer = stock_class.from_pretrained(trained), AutoTokenizer.from_pretrained(trained)
    expected = [tokenizer.decode(stock(features(clip)[None])[0].argmax(-1)) for clip in audio]
    transcriber = Transcriber.from_pretrained(trained, device="cpu", dtype="float32", batch_size=4, window_seconds=2)
    assert transcriber(audio) == expected
    assert transcriber.transcribe(audio[-1]).words[-1].start == pytest.approx(5.2, abs=0.05)


def test_a_callers_batches_are_padded_without_a_trace():
    model, clips = (
        adapt_model(stock_class(BankConfig(pad_token_id=0))),
        [features(np.random.randn(n)) for n in (5000, 21_000)],
    )
    batch = {"input_features": pad_sequence(clips, True), "labels": torch.tensor([[3, -100], [4, 5]])}
    batch["attention_mask"] = pad_sequence([torch.ones(len(clip)) for clip in clips], True)
    pad = BatchPadder(3, model)
    pad({name: tensor[:, :2] for name, tensor in batch.items()})  # The first batch keeps its width.
    padded, plain = model(**(wider := pad(batch))), model(**batch)
    assert wider["input_features"].shape == (3, 150, 20)
    assert_close((padded.loss, cut_outputs(padded.logits, model.frontend, batch)), (plain.loss, plain.logits))
