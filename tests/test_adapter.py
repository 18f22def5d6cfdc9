import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCTC,
    BertConfig,
    BertModel,
    Wav2Vec2ForCTC,
    Wav2Vec2ForSequenceClassification,
    Wav2Vec2Model,
    pipeline,
)

from optimum_gaudi import adapt_model, adapt_transformers_to_gaudi, restore_transformers
from optimum_gaudi.utils import check_min_version, warn0

from .helpers import assert_close, model_pair, random_batch, stock_model, stock_transcripts, tiny_config

BUILDERS = {
    "from_pretrained": lambda folder: Wav2Vec2ForCTC.from_pretrained(folder),
    "auto": lambda folder: AutoModelForCTC.from_pretrained(folder),
    "auto backbone": lambda folder: AutoModel.from_pretrained(folder),
    "from_config": lambda _: AutoModelForCTC.from_config(tiny_config()),
    "constructor": lambda _: Wav2Vec2ForCTC(tiny_config()),
    "keyword": lambda _: Wav2Vec2Model(config=tiny_config()),
    "pipeline": lambda folder: pipeline("automatic-speech-recognition", str(folder), device="cpu").model,
}


def ours_in(model):
    return {name for name, module in model.named_modules() if type(module).__module__.startswith("optimum_gaudi")}


def tiny_bert(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return BertModel(BertConfig(vocab_size=9, **sizes, **options)).eval()


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_every_way_to_build_a_model_is_swapped_until_restored(build, checkpoint):
    adapt_transformers_to_gaudi()
    adapt_transformers_to_gaudi()
    swapped = build(checkpoint)
    restore_transformers()
    stock = build(checkpoint)
    assert "" in ours_in(swapped)
    assert ours_in(stock) == set()
    assert ours_in(swapped) == ours_in(adapt_model(stock))


def test_loading_through_the_adapter_gives_stocks_weights(checkpoint):
    stock = Wav2Vec2ForCTC.from_pretrained(checkpoint)
    adapt_transformers_to_gaudi()
    assert_close(Wav2Vec2ForCTC.from_pretrained(checkpoint).state_dict(), stock.state_dict(), 0)


def test_the_last_call_decides_on_exact_padding(checkpoint):
    stock, batch = Wav2Vec2ForCTC.from_pretrained(checkpoint), random_batch([2000, 5000])
    adapt_transformers_to_gaudi()
    adapt_transformers_to_gaudi(exact_padding=False)
    assert_close(Wav2Vec2ForCTC.from_pretrained(checkpoint)(**batch).logits, stock(**batch).logits)


def test_importing_the_package_loads_no_torch_and_using_it_patches_nothing():
    script = """
import sys, optimum_gaudi, optimum_gaudi.cli, optimum_gaudi.utils
assert "torch" not in sys.modules
from transformers import Wav2Vec2ForCTC, AttentionInterface
before = dict(vars(Wav2Vec2ForCTC)), list(AttentionInterface())
from optimum_gaudi import *
assert before == (dict(vars(Wav2Vec2ForCTC)), list(AttentionInterface()))
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_other_models_are_left_alone_or_refused():
    adapt_transformers_to_gaudi()
    assert ours_in(tiny_bert()) == set()
    with pytest.raises(ValueError, match="BertModel has no Gaudi port"):
        adapt_model(tiny_bert())


def test_a_head_without_a_port_gets_an_exact_backbone():
    stock, ours = model_pair(Wav2Vec2ForSequenceClassification, use_weighted_layer_sum=True)
    batch = random_batch([2000, 5000])
    logits = ours(batch["input_values"], batch["attention_mask"]).logits
    assert_close(logits[:1], stock(batch["input_values"][:1, :2000]).logits)


def test_a_subclass_keeps_its_own_forward():
    class Custom(Wav2Vec2ForCTC):
        def forward(self, values):
            return super().forward(values).logits.shape

    adapt_transformers_to_gaudi()
    model = Custom(tiny_config())
    assert model(torch.zeros(1, 400)) == (1, 1, 32)
    assert "wav2vec2" in ours_in(model)


def test_a_saved_model_is_a_plain_checkpoint(tmp_path):
    stock, ours = model_pair()
    ours.save_pretrained(tmp_path / "ours")
    stock.save_pretrained(tmp_path / "stock")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()
    assert json.loads((tmp_path / "ours" / "config.json").read_text())["architectures"] == ["Wav2Vec2ForCTC"]


def test_copies_stay_adapted():
    _, ours = model_pair()
    batch = random_batch([2000, 5000])
    rebuilt = type(ours)(ours.config).eval()
    rebuilt.load_state_dict(ours.state_dict())
    for twin in (copy.deepcopy(ours), rebuilt):
        assert_close(twin(**batch).logits, ours(**batch).logits, 0)
    assert pickle.loads(pickle.dumps(type(ours))) is type(ours)


def test_a_batched_pipeline_gives_each_clips_own_transcript(checkpoint):
    clips = [np.random.randn(n).astype(np.float32) for n in (16_000, 40_000)]
    expected = stock_transcripts(checkpoint, clips)
    adapt_transformers_to_gaudi()
    recognise = pipeline("automatic-speech-recognition", str(checkpoint), device="cpu", batch_size=2)
    assert [row["text"] for row in recognise(clips)] == expected


def test_a_stock_model_that_names_our_attention_still_gets_its_mask():
    adapt_transformers_to_gaudi()
    restore_transformers()
    fused, plain = stock_model(attn_implementation="gaudi_fused_sdpa"), stock_model()
    batch = random_batch([2000, 5000])
    assert_close(fused(**batch).logits, plain(**batch).logits)


@pytest.mark.parametrize(("value", "expected"), [("1", "gaudi_fused_sdpa"), ("0", "sdpa")])
def test_use_flash_attention_sets_the_default_and_yields_to_a_request(monkeypatch, value, expected):
    monkeypatch.setenv("USE_FLASH_ATTENTION", value)
    assert adapt_model(stock_model()).config._attn_implementation == expected
    adapt_transformers_to_gaudi()
    assert Wav2Vec2ForCTC(tiny_config()).config._attn_implementation == expected
    assert Wav2Vec2ForCTC(tiny_config(attn_implementation="eager")).config._attn_implementation == "eager"


def test_attention_that_cannot_be_static_is_refused():
    adapt_transformers_to_gaudi()
    with pytest.raises(ValueError, match="does not run on static shapes"):
        Wav2Vec2ForCTC(tiny_config(attn_implementation="flex_attention"))


def test_warn0_warns_in_the_first_process_only(monkeypatch, recwarn):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        warn0(f"rank {rank}", FutureWarning)
    assert [(str(each.message), each.category) for each in recwarn] == [("rank 0", FutureWarning)]


def test_check_min_version():
    check_min_version("0.1.0")
    with pytest.raises(ImportError, match=r"needs optimum_gaudi 99\.0"):
        check_min_version("99.0")
