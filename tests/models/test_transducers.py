"""The ports of Parakeet TDT and RNNT as models."""

import pickle

import pytest
import torch
import transformers

from optimum_gaudi import adapt_transformers_to_gaudi, restore_transformers
from optimum_gaudi.backends.cpu import backend, onednn
from optimum_gaudi.errors import UsageError
from optimum_gaudi.execution.preparation import Preparation
from optimum_gaudi.models import registry
from optimum_gaudi.models.port import Ported
from optimum_gaudi.ops.transducer import transducer_loss

from ..helpers import assert_close, gradients
from ..transducers import BLANK, KINDS, PAD, needs_transducers, stock_transducer, transducer_pair

POSITIONS, LABELS = [300, 131, 0, 57], [[3, 4, 4, 7, 2], [5, 2], [], [9]]


def batch(padding=-100):
    mask = torch.arange(max(POSITIONS)) < torch.tensor(POSITIONS)[:, None]
    labels = torch.tensor([row + [padding] * (6 - len(row)) for row in LABELS])
    return {"input_features": torch.randn(*mask.shape, 16), "attention_mask": mask.long(), "labels": labels}


def alone(inputs):
    for features, count, ids in zip(inputs["input_features"], POSITIONS, LABELS, strict=True):
        if count:
            clip = {"input_features": features[None, :count], "attention_mask": torch.ones(1, count).long()}
            yield clip | {"decoder_input_ids": torch.tensor([[BLANK, *ids]])}, torch.tensor([ids])


@needs_transducers
@pytest.mark.parametrize("padding", [-100, PAD, BLANK])
def test_tdts_loss_and_gradients_are_stocks_on_each_clip_alone(padding):
    (stock, ours), inputs = transducer_pair("TDT", bins=16), batch(padding)
    expected = torch.stack([stock(**clip, labels=labels).loss for clip, labels in alone(inputs)]).mean()
    output = ours(**inputs)
    assert output.logits is None and ours.count_loss_terms(inputs) == 3
    assert_close(output.loss, expected)
    expected.backward(), output.loss.backward()
    assert_close(gradients(ours), gradients(stock))


@needs_transducers
def test_rnnts_loss_is_the_mean_over_all_tokens_for_stocks_logits():
    """Stock's own needs torchaudio. The loss of given logits is compared with every path in the tests of ops."""
    (stock, ours), inputs, losses = transducer_pair("RNNT", bins=16), batch(), []
    for clip, labels in alone(inputs):
        logits = stock(**clip).logits
        frames, tokens = torch.tensor([logits.shape[1]]), torch.tensor([labels.shape[1]])
        rest = logits, logits[:, 0], labels, frames, tokens
        losses.append(transducer_loss(lambda block, _: block[:, :, 0], *rest, blank=BLANK, reduction="sum"))
    assert ours.count_loss_terms(inputs) == 8
    assert_close(loss := ours(**inputs).loss, sum(losses) / 8)
    loss.backward(), (sum(losses) / 8).backward()
    assert_close(gradients(ours), gradients(stock))


@needs_transducers
@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
@pytest.mark.parametrize("kind", KINDS)
def test_stocks_logits_and_generate_stay(kind):
    (stock, ours), (clip, _) = transducer_pair(kind, bins=16), next(alone(batch()))
    with torch.no_grad():
        assert_close(ours(**clip).logits, logits := stock(**clip).logits)
        cells = torch.tensor([[0, 0], [3, 1], [3, 2]])
        assert_close(ours(**clip, cells=cells).logits, logits[:, cells[:, 0], cells[:, 1], : BLANK + 1])
    del clip["decoder_input_ids"]
    assert_close(dict(ours.generate(**clip)), dict(stock.generate(**clip)))
    assert type(pickle.loads(pickle.dumps(ours))) is type(ours)


@needs_transducers
def test_decoder_inputs_that_are_not_the_labels_are_refused():
    ours, labels = transducer_pair("TDT")[1], torch.tensor([[3, 4, PAD]])
    ours.check_batch({"labels": labels, "decoder_input_ids": torch.tensor([[BLANK, 3, 4, PAD]])})
    with pytest.raises(UsageError, match="Pass the labels alone"):
        ours.check_batch({"labels": labels, "decoder_input_ids": torch.tensor([[BLANK, 3, 5, PAD]])})


@needs_transducers
@pytest.mark.parametrize("kind", KINDS)
def test_the_adapter_swaps_them_and_restores_their_encoder(kind):
    model, constructor = stock_transducer(kind), transformers.ParakeetEncoder.__init__
    adapt_transformers_to_gaudi()
    built = type(model)(model.config)
    assert all(isinstance(each, Ported) for each in (built, built.encoder, built.decoder))
    restore_transformers()
    assert transformers.ParakeetEncoder.__init__ is constructor


@pytest.mark.parametrize(("name", "release"), [("parakeet_tdt", "5.9"), ("parakeet_rnnt", "5.12")])
def test_an_older_release_names_the_one_that_is_needed(name, release, monkeypatch):
    monkeypatch.delitem(registry.PORTS, name, raising=False)
    with pytest.raises(UsageError, match=f"Install transformers {release} or later"):
        registry.check_model_type(name, "M", None)


@needs_transducers
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_copy_for_inference_follows_the_weights_at_any_length(kind, monkeypatch):
    monkeypatch.setattr(backend, "_processor", lambda: {"vendor_id": "AuthenticAMD"})
    monkeypatch.setattr(onednn, "beats_blas", lambda: True)
    (stock, ours), preparation, clips = transducer_pair(kind, bins=16), Preparation(), list(alone(batch()))
    for _ in range(2):
        copy = preparation(ours, torch.float32)
        assert (copy.decoder.lstm is not ours.decoder.lstm) == onednn.has(torch.float32)
        for clip, _ in (clips[1], clips[0], clips[2]):
            assert_close(copy(**clip).logits, stock(**clip).logits)
        for parameter in stock.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.02)
        ours.load_state_dict(stock.state_dict())
