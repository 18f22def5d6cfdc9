"""The published conformers on real recordings. Each is a download of 2.4 GB. `pytest -s` prints the figures."""

import jiwer
import pytest
from transformers import AutoFeatureExtractor, AutoModel

import optimum_gaudi
from optimum_gaudi import Transcriber, evaluate

from .conformers import Stock
from .helpers import read_all
from .test_real_speech import clips

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", ["nvidia/parakeet-ctc-0.6b", "facebook/wav2vec2-conformer-rope-large-960h-ft"])
def test_batches_give_stocks_transcripts_and_int8_stays_close(speech, name):
    paths, said = clips(speech / "librispeech")
    texts = Transcriber.from_pretrained(name, device="cpu", dtype="float32", batch_size=4)(paths)
    assert len(texts) == 60 and texts == Stock(name)(read_all(paths))
    narrow = evaluate(Transcriber.from_pretrained(name, device="cpu", dtype="int8"), speech / "librispeech")["wer"]
    print("WER in fp32 and int8:", wer := jiwer.wer(said, list(map(str.upper, texts))), narrow)
    assert wer < 0.06 and narrow < wer + 0.01


def test_w2v_bert_learns_the_digits_with_a_new_vocabulary(speech, tmp_path):
    """Its first 4 layers of 24, which take a sixth of the time."""
    name, model = "facebook/w2v-bert-2.0", tmp_path / "model"
    AutoModel.from_pretrained(name, num_hidden_layers=4).save_pretrained(model)
    AutoFeatureExtractor.from_pretrained(name).save_pretrained(model)
    flags = {"max_steps": 300, "per_device_train_batch_size": 8, "learning_rate": 2e-4, "warmup_steps": 20}
    flags |= {"mask_time_prob": 0, "save_strategy": "no", "report_to": "none", "logging_steps": 20}
    results = optimum_gaudi.finetune(model, speech / "digits", tmp_path / "out", device="cpu", **flags)
    print(results)
    assert results["eval_wer"] < 0.15
