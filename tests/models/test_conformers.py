"""What is particular to the conformers. test_family.py has the promises that they share."""

import numpy as np
import pytest
import torch

from optimum_gaudi import GaudiTrainer, GaudiTrainingArguments
from optimum_gaudi.checkpoints import Checkpoint
from optimum_gaudi.errors import UsageError
from optimum_gaudi.models import registry

from ..conformers import Stock, write_conformer
from ..family import BY_ID
from ..helpers import assert_close

WITH_BATCH_NORM = [name for name in ("hubert-batch-norm", "conformer-rotary", "ParakeetForCTC") if name in BY_ID]
needs_parakeet = pytest.mark.skipif("ParakeetForCTC" not in BY_ID, reason="needs transformers 4.57")


def statistics(model):
    return {name: each.clone() for name, each in model.state_dict().items() if "running_" in name}


@pytest.mark.parametrize("prefix", ["Wav2Vec2Bert", "Parakeet"])
def test_from_the_waveform_on_a_clip_does_not_depend_on_its_neighbours(prefix, tmp_path):
    """The lengths are odd and even numbers of windows, and too few for a frame."""
    checkpoint = Checkpoint(str(write_conformer(tmp_path, prefix)))
    frontend, stock = checkpoint.frontend(config := checkpoint.config()), Stock(tmp_path)
    clips = [np.random.normal(0.1, 0.1, n).astype(np.float32) for n in (4000, 4160, 4321, 4719, 4720, 9000, 100, 0)]
    logits = checkpoint.model("ctc", config)[0](**frontend.collate(list(map(frontend.features, clips)), 9600)).logits
    counts = frontend.count_frames(list(map(len, clips)))
    for clip, count, actual in zip(clips[:-2], counts, logits, strict=False):
        assert_close(actual[:count], stock.logits(clip))
    assert counts[-2:] == [0, 0] and logits.isfinite().all()


@pytest.mark.parametrize("name", WITH_BATCH_NORM[1:])
def test_batch_norm_learns_from_real_frames_only(name):
    case = BY_ID[name]
    (stock, ours), batch = (model.train() for model in case.pair()), case.batch([6000, 6000, 0], 9000)
    expected = stock(batch[case.input_name][:2, : case.positions(6000)]).logits
    assert_close(ours(**batch).logits[:2, : expected.shape[1]], expected)
    assert_close(statistics(ours), statistics(stock))


@pytest.mark.parametrize("name", WITH_BATCH_NORM)
@pytest.mark.parametrize(
    ("flag", "is_new", "stays"), [(None, False, True), (None, True, False), (False, False, False), (True, True, True)]
)
def test_fine_tuning_keeps_the_statistics_that_were_learned(name, flag, is_new, stays, tmp_path):
    model, clip = BY_ID[name].pair()[1], {key: each[0] for key, each in BY_ID[name].batch([6000]).items()}
    for norm in (each for each in model.modules() if is_new and isinstance(each, torch.nn.BatchNorm1d)):
        norm.reset_running_stats()
    before, options = statistics(model), {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no"}
    args = GaudiTrainingArguments(str(tmp_path), max_steps=1, freeze_batch_norm=flag, **options)
    GaudiTrainer(model, args=args, train_dataset=[clip]).train()
    assert {each.equal(before[key]) for key, each in statistics(model).items()} == {stays}


def test_rotary_positions_keep_their_precision_in_bf16():
    model = BY_ID["conformer-rotary"].pair(num_attention_heads=1)[1]
    rotations, hidden = model.base_model.encoder.embed_positions, torch.zeros(1, 2000, 16)
    expected = rotations(hidden)
    assert_close(rotations.bfloat16()(hidden.bfloat16()).float(), expected, 0.01)


@needs_parakeet
def test_weights_in_fp32_are_not_rounded_to_the_dtype_that_the_config_names(tmp_path):
    (stock := BY_ID["ParakeetForCTC"].pair()[0]).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace("float32", "bfloat16"))
    checkpoint = Checkpoint(str(tmp_path))
    assert_close(checkpoint.model("ctc", checkpoint.config())[0].state_dict(), stock.state_dict(), 0)


@needs_parakeet
def test_parakeets_generate_gives_stocks_tokens():
    case = BY_ID["ParakeetForCTC"]
    inputs = case.inputs(case.batch([9000, 5000]))
    inputs["input_features"] *= inputs["attention_mask"][:, :, None]
    assert_close(*(model.generate(**inputs) for model in case.pair()))


def test_a_release_that_lacks_the_architecture_names_the_one_that_has_it(tmp_path, monkeypatch):
    monkeypatch.delitem(registry.PORTS, "parakeet_ctc", raising=False)  # As it is on the oldest.
    (tmp_path / "config.json").write_text('{"model_type": "parakeet_ctc"}')
    with pytest.raises(UsageError, match=r"Install transformers 4\.57 or later"):
        Checkpoint(str(tmp_path)).config()
