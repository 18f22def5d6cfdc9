"""Beside optimum-habana 1.21.2's own code, which is known to run on real cards. `make test-matrix` supplies it."""

import importlib.util
from importlib.metadata import PackageNotFoundError, distribution

import pytest
import torch
from simulated_gaudi.card import UnverifiedError, card, watch
from simulated_gaudi.settings import is_lazy
from transformers import AttentionInterface, AttentionMaskInterface, LlamaConfig, LlamaModel, Wav2Vec2ForCTC
from transformers.models.wav2vec2 import modeling_wav2vec2 as stock

from optimum_gaudi import adapt_transformers_to_gaudi

from ...hardware.helpers import on_card
from ...helpers import RANDOMNESS, assert_close, random_batch, stock_model, tiny_config

try:
    UPSTREAM = distribution("optimum-habana")
except PackageNotFoundError:
    pytest.skip("needs optimum-habana 1.21.2 and transformers 4.55", allow_module_level=True)


def load(path):
    """One of its files, unmodified, without the package's __init__ and the dependencies that it would import."""
    spec = importlib.util.spec_from_file_location(
        "upstream", UPSTREAM.locate_file(f"optimum/habana/transformers/{path}")
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def apply_upstream(monkeypatch):
    for registry in (AttentionInterface, AttentionMaskInterface):
        without_ours = {name: entry for name, entry in registry._global_mapping.items() if name != "gaudi_fused_sdpa"}
        monkeypatch.setattr(registry, "_global_mapping", without_ours)

    def apply():
        port, attention = (
            load("models/wav2vec2/modeling_wav2vec2.py"),
            load("integrations/gaudi_fused_sdpa_attention.py"),
        )
        monkeypatch.setattr(stock, "_compute_mask_indices", port._gaudi_wav2vec2_compute_mask_indices)
        monkeypatch.setattr(stock.Wav2Vec2Model, "_mask_hidden_states", port._gaudi_wav2vec2_mask_hidden_states)
        monkeypatch.setattr(stock.Wav2Vec2Model, "forward", port.gaudi_wav2vec2_forward)
        monkeypatch.setattr(stock.Wav2Vec2Encoder, "forward", port.gaudi_wav2vec2_encoder_forward)
        monkeypatch.setattr(stock.Wav2Vec2ForCTC, "forward", port.gaudi_wav2vec2forctc_forward)
        calls = []

        def counted(*args, **kwargs):
            calls.append(kwargs | {"mask": args[4]})
            return attention.gaudi_fused_sdpa_attention_forward(*args, **kwargs)

        AttentionInterface.register("gaudi_fused_sdpa", counted)
        return calls

    return apply


@pytest.mark.parametrize("graphs", [False, True] if is_lazy() else [False])
@pytest.mark.parametrize("with_mask", [False, True])
def test_its_wav2vec2_trains_under_the_documented_rules(apply_upstream, monkeypatch, graphs, with_mask):
    monkeypatch.setattr(card, "strict", False)
    apply_upstream()
    model = stock_model(**RANDOMNESS | {"layerdrop": 0.0}, attn_implementation="gaudi_fused_sdpa").train().to("hpu")
    model.freeze_feature_encoder()
    if graphs:
        torch.hpu.ModuleCacher()(model=model, inplace=True)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    batch = random_batch([8000, 6000]) | ({} if with_mask else {"attention_mask": None})
    for _ in range(8):
        inputs = on_card({name: tensor for name, tensor in batch.items() if tensor is not None})
        with watch() as step:
            with torch.autocast("hpu", torch.bfloat16):
                loss = model(**inputs).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    assert (step["CTCLoss"], step["FusedSDPA"], step["replay"]) == (1, 2, graphs)
    if not graphs:
        print({name: step[name] for name in ("host_read", "host_draw", "mask_write")})


@pytest.mark.skipif(not is_lazy(), reason="about HPU graphs")
def test_the_strict_level_sees_what_its_graphs_would_freeze(apply_upstream):
    apply_upstream()
    model = torch.hpu.ModuleCacher()(stock_model(**RANDOMNESS).train().to("hpu"))
    with pytest.raises(UnverifiedError, match="frozen"):
        model(**on_card(random_batch([8000, 6000])))


@pytest.mark.parametrize("ours_first", [False, True])
def test_wav2vec2_is_ours_and_other_models_stay_its_own(apply_upstream, ours_first):
    reference, batch = stock_model(), random_batch([3000, 8000])
    alone = reference(batch["input_values"][:1, :3000]).logits
    if ours_first:
        adapt_transformers_to_gaudi()
    its_calls = apply_upstream()
    if not ours_first:
        adapt_transformers_to_gaudi()

    model = Wav2Vec2ForCTC(tiny_config()).eval()
    model.load_state_dict(reference.state_dict())
    with watch() as seen:
        logits = model.to("hpu")(**on_card(batch)).logits.cpu()
    assert_close(logits[:1, : alone.shape[1]], alone)
    assert (seen["FusedSDPA"], its_calls) == (2, [])

    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 4,
    }
    other = LlamaModel(LlamaConfig(**sizes, attn_implementation="gaudi_fused_sdpa")).to("hpu")
    other(**on_card({"input_ids": torch.tensor([[1, 2]]), "attention_mask": torch.tensor([[0, 1]])}))
    assert [call["mask"] for call in its_calls] == [None]  # As without our package.
